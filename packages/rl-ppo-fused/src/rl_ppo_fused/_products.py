"""Matrix products, and sums of them, in float32."""

import numpy as np
import torch
from torch import Tensor


def operand_dtype(weight: Tensor) -> torch.dtype:
    """Only CUDA multiplies half precision into float32, and most CPUs are slow at it anyway."""
    return weight.dtype if weight.is_cuda else torch.float32


def multiply(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """`left @ right` in float32. Passing `out` also keeps autocast away."""
    if out is None:
        out = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    if left.dtype == torch.float32:
        return torch.addmm(out, left, right, out=out) if add else torch.mm(left, right, out=out)
    if add:
        return torch.addmm(out, left, right, out_dtype=torch.float32, out=out)
    return torch.mm(left, right, out_dtype=torch.float32, out=out)


def add_quietly(total: Tensor, term: Tensor) -> Tensor:
    """`total.add_(term)`, without waking torch's CPU threads while the blocks have the cores."""
    if not total.is_cpu:
        return total.add_(term)
    with np.errstate(all="ignore"):
        np.add(total.numpy(), term.numpy(), out=total.numpy())
    return total
