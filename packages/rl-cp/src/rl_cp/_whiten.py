"""Masked whitening over any group of ranks."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from . import _exact
from ._collective import AllReduce, on_group_device
from ._inputs import mask_problem


def whiten(
    values: Tensor,
    group: dist.ProcessGroup | None,
    *,
    mask: Tensor | None = None,
    shift_mean: bool = True,
    unbiased: bool = True,
    eps: float = 1e-8,
    exact: bool = False,
) -> Tensor:
    """`(values - mean) / sqrt(variance + eps)`, with the statistics of the whole group's values.

    Every rank of `group` calls it, with any number of values; `None` means this process alone.
    Entries whose `mask` is 0 are not read, and come back as 0. The variance of fewer than two
    values is 0. `shift_mean=False` adds the mean back. With `exact`, the result (not its gradient)
    has the same bits however the values are spread over ranks.

    Differentiable, in two collectives. The result is float64 for float64 values, else float32.
    """
    values = on_group_device(values, group)
    problem = mask_problem(values, mask) if eps >= 0 else f"eps must be at least 0, not {eps}"
    if mask is None or problem:
        mask = torch.ones_like(values, dtype=torch.bool)
    keep = mask.to(values.device, torch.bool)
    kept = torch.where(keep, values.double(), 0)
    # Deviations are summed in a second pass, since E[x²] - E[x]² cancels when the mean is large.
    total, count = _group_sums(torch.stack([kept, keep.double()]), group, exact, problem)
    count = count.detach()
    mean = total / count.clamp(min=1)
    centred = torch.where(keep, kept - mean, 0)
    (squares,) = _group_sums((centred * centred)[None], group, exact, None)
    variance = squares / (count - int(unbiased)).clamp(min=1) + eps
    result = centred / _root(variance.masked_fill(variance == 0, 1), exact)
    if not shift_mean:
        result = torch.where(keep, result + mean, 0)
    return result.to(torch.promote_types(values.dtype, torch.float32))


def _root(variance: Tensor, exact: bool) -> Tensor:
    root = variance.sqrt()
    if not (exact and variance.is_cpu):
        return root
    # On a CPU torch takes MKL's root, whose last bit follows the processor. Python's does not.
    return (root - root.detach()).nan_to_num(0) + math.sqrt(variance.item())


def _group_sums(
    terms: Tensor, group: dist.ProcessGroup | None, exact: bool, problem: str | None
) -> Tensor:
    """For each `i`, the sum of `terms[i]` over the group."""
    terms = terms[..., None].flatten(1)
    shape = terms.shape
    all_reduce = AllReduce(group, terms, problem)

    def add_up(terms: Tensor) -> Tensor:
        if not exact:
            return all_reduce.sum(terms.sum(1))
        rows = torch.arange(len(terms), device=terms.device)[:, None].expand(shape)
        cells = _exact.accumulate(terms.flatten(), rows.flatten(), len(terms))
        return _exact.to_float64(all_reduce.sum(cells))

    return all_reduce.linear(
        terms, add_up, lambda grad: all_reduce.sum(grad)[:, None].expand(shape)
    )
