"""The convolution in plain torch, for one sequence. The kernels are tested against this."""

import torch.nn.functional as F
from torch import Tensor


def short_convolution(x: Tensor, weight: Tensor, bias: Tensor, silu: bool = True) -> Tensor:
    size = weight.shape[1]
    padded = F.pad(x, (0, 0, size - 1, 0))
    out = bias + sum(padded[tap : tap + len(x)] * weight[:, tap] for tap in range(size))
    return F.silu(out) if silu else out
