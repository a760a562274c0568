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
    dropped = None if mask is None or problem else mask.to(values.device).logical_not()

    def masked(fresh: Tensor) -> Tensor:
        return fresh if dropped is None else fresh.masked_fill_(dropped, 0)

    # In place where autograd allows it, since a large new tensor costs more than its arithmetic.
    kept = masked(values.to(torch.float64, copy=True))
    own_count = kept.new_full((1,), kept.numel())
    if dropped is not None:
        own_count -= dropped.count_nonzero()
    # Deviations are summed in a second pass, since E[x²] - E[x]² cancels when the mean is large.
    total, count = _sum_and_count(kept, own_count, group, exact, problem)
    mean = total / count.clamp(min=1)
    centred = masked(kept.sub_(mean))
    squares, _ = _sum_and_count(centred * centred, own_count, group, exact, None)
    variance = squares / (count - int(unbiased)).clamp(min=1) + eps
    result = centred / _root(variance.masked_fill(variance == 0, 1), exact)
    if not shift_mean:
        result = masked(result + mean)
    return result.to(torch.promote_types(values.dtype, torch.float32))


def _root(variance: Tensor, exact: bool) -> Tensor:
    root = variance.sqrt()
    if not (exact and variance.is_cpu):
        return root
    # On a CPU torch takes MKL's root, whose last bit follows the processor. Python's does not.
    return (root - root.detach()).nan_to_num(0) + math.sqrt(variance.item())


def _sum_and_count(
    terms: Tensor, count: Tensor, group: dist.ProcessGroup | None, exact: bool, problem: str | None
) -> tuple[Tensor, Tensor]:
    """The sums of `terms` and of `count` over the group, in one collective."""
    terms = terms.flatten()
    size = len(terms)
    all_reduce = AllReduce(group, terms, problem)

    def add_up(terms: Tensor) -> Tensor:
        if exact:
            return _exact.to_float64(all_reduce.sum(_exact.accumulate_each([terms, count])))
        return all_reduce.sum(torch.stack([terms.sum(), count[0]]))

    sums = all_reduce.linear(terms, add_up, lambda grad: all_reduce.sum(grad)[0].expand(size))
    return sums[0], sums[1].detach()
