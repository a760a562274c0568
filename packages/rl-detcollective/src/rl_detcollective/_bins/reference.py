"""The bins' arithmetic in plain torch. `cpu` and `cuda` have the same functions and bits.

It also serves devices that have no kernels of their own.
"""

import torch
from torch import Tensor

from . import formats
from .formats import EMPTY, LOWEST, BinFormat, Bins, blocks


def move_up(bins: Bins, window: Tensor) -> None:
    """Move each element to `window`, which is not below its own, and clear the stale counts."""
    for block in blocks(len(window)):
        part = bins.select(block)
        target = window[block].clamp(min=LOWEST)
        step = target - part.window
        # After one step up, the old high count has the new low one's unit. Lower digits are
        # dropped.
        part.low.copy_(torch.where(step == 0, part.low, part.high * (step == 1)))
        part.high.mul_(step == 0)
        part.window.copy_(target)


def add(bins: Bins, terms: Tensor, starts: Tensor) -> None:
    """Add `terms[term, run, :]` to the elements from `starts[run]` on."""
    count, runs, width = terms.shape
    columns = max(1, formats.BLOCK // (count * runs))
    for first in range(0, width, columns):
        block = terms[:, :, first : first + columns]
        offsets = torch.arange(first, first + block.shape[2], device=terms.device)
        index = (starts.to(terms.device)[:, None] + offsets).flatten()
        part = bins.select(index)
        _add_block(part, block.flatten(1).double())
        for whole, changed in zip(bins, part, strict=True):
            whole[index] = changed


def _add_block(bins: Bins, terms: Tensor) -> None:
    form = bins.format
    # The largest exponent among an element's terms decides its window.
    field = ((terms.view(torch.int64) >> 52) & 0x7FF).amax(0)
    window = ((field - form.field_offset) // form.bin_bits).clamp(min=LOWEST)
    window = torch.where(window > form.highest, form.non_finite, window).maximum(bins.window)
    move_up(bins, window.to(torch.uint8))

    high_rounder = form.rounder_bits + window * form.window_step
    low_rounder = high_rounder - form.window_step
    # Adding the rounder leaves the digit in the low bits. What it rounded away is exact, and gives
    # the low digit in the same way.
    rounded = terms + high_rounder.view(torch.float64)
    rest = terms - (rounded - high_rounder.view(torch.float64))
    high = rounded.view(torch.int64) - high_rounder
    low = (rest + low_rounder.view(torch.float64)).view(torch.int64) - low_rounder

    finite = window != form.non_finite
    bins.high.add_(torch.where(finite, high, ~(terms < form.term_limit)).sum(0))
    bins.low.add_(torch.where(finite, low, ~(terms > -form.term_limit)).sum(0))


def to_float(
    form: BinFormat, window: Tensor, high: Tensor, low: Tensor, dtype: torch.dtype
) -> Tensor:
    """The value of counts that are already rounded to float64."""
    unit = (form.unit_bits + window.long() * form.window_step).view(torch.float64)
    total = (high + low * 2.0**-form.bin_bits) * unit
    infinite = torch.where(high > 0, torch.where(low > 0, torch.nan, torch.inf), -torch.inf)
    total = torch.where(window == form.non_finite, infinite, total).to(dtype)
    # One zero and one NaN, so that equal sums have equal bits.
    return total.masked_fill_((window == EMPTY) | (total == 0), 0).masked_fill_(
        total.isnan(), torch.nan
    )


def value(bins: Bins, out: Tensor) -> None:
    """`out` may be the memory of the high counts."""
    for block in blocks(len(out)):
        window, high, low = bins.select(block)
        out[block] = to_float(bins.format, window, high.double(), low.double(), out.dtype)
