"""The number format of `ExactSum`, and its arithmetic in plain torch.

The binary exponents are cut into fixed bins of 48 bits. An element keeps two neighbouring bins, its
window: the one that its largest term reaches and the one below, each as an int64 count of that
bin's unit. A term's digit in a bin depends on the term alone, and integer addition is associative,
so the final window holds the same two integers in whatever order the terms came. This is the binned
summation of Demmel and Nguyen, with integer accumulators.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

BIN_BITS = 48
# A window that moves up by two or more forgets both counts. The two special windows lie that far
# from the ordinary ones, so they need no rule of their own.
EMPTY = 0  # the counts are stale, which makes a reset cheap
LOWEST = 2
HIGHEST = 7
NON_FINITE = 9  # high counts +inf, low counts -inf, and NaN counts as both
# The high count of window w has the unit 2 ** (BIN_BITS * w + UNIT_OFFSET).
UNIT_OFFSET = -223
# A term with this float64 exponent field is the first that would belong to window 0.
FIELD_OFFSET = 1023 + UNIT_OFFSET - 1
# Adding 1.5 * 2**52 units to a float64 rounds it to whole units and leaves their number in the low
# bits. These are that constant's bits for window 0, and its step from one window to the next.
ROUNDER_BITS = ((1023 + 52 + UNIT_OFFSET) << 52) | (1 << 51)
WINDOW_STEP = BIN_BITS << 52
UNIT_BITS = (1023 + UNIT_OFFSET) << 52
# A float64 term of this size or more counts as infinite.
TERM_LIMIT = 2.0 ** (BIN_BITS * (HIGHEST + 1) + UNIT_OFFSET - 1)
LARGEST_DIGIT = 1 << (BIN_BITS - 1)
# This many digits cannot overflow a count.
CAPACITY = (1 << 63) // LARGEST_DIGIT - 1

_BLOCK = 1 << 22


class Format(NamedTuple):
    bin_bits: int
    unit_offset: int
    highest: int

    @property
    def non_finite(self) -> int:
        return self.highest + 2

    @property
    def field_offset(self) -> int:
        return 1023 + self.unit_offset - 1


COMPACT = Format(20, -151, 13)


class Bins(NamedTuple):
    """Three flat tensors of one length."""

    window: Tensor
    high: Tensor
    low: Tensor

    def select(self, index: slice | Tensor) -> "Bins":
        return Bins(self.window[index], self.high[index], self.low[index])


def blocks(size: int) -> Iterator[slice]:
    """Stretches of a sum that are short enough for temporaries not to matter."""
    return (slice(first, first + _BLOCK) for first in range(0, size, _BLOCK))


def move_up(bins: Bins, window: Tensor) -> None:
    """Move each element to `window`, which is not below its own, and clear the stale counts."""
    for block in blocks(len(window)):
        part, target = bins.select(block), window[block].clamp(min=LOWEST)
        step = target - part.window
        part.low.copy_(torch.where(step == 0, part.low, part.high * (step == 1)))
        part.high.mul_(step == 0)
        part.window.copy_(target)


def add(bins: Bins, terms: Tensor, starts: Tensor) -> None:
    """Add `terms[term, run, :]` to the elements from `starts[run]` on."""
    count, runs, width = terms.shape
    columns = max(1, _BLOCK // (count * runs))
    for first in range(0, width, columns):
        block = terms[:, :, first : first + columns]
        offsets = torch.arange(first, first + block.shape[2], device=terms.device)
        index = (starts.to(terms.device)[:, None] + offsets).flatten()
        part = bins.select(index)
        _add_block(part, block.flatten(1).double())
        for whole, changed in zip(bins, part, strict=True):
            whole[index] = changed


def _add_block(bins: Bins, terms: Tensor) -> None:
    field = ((terms.view(torch.int64) >> 52) & 0x7FF).amax(0)
    window = ((field - FIELD_OFFSET) // BIN_BITS).clamp(min=LOWEST)
    window = torch.where(window > HIGHEST, NON_FINITE, window).maximum(bins.window)
    move_up(bins, window.to(torch.uint8))

    high_rounder = ROUNDER_BITS + window * WINDOW_STEP
    low_rounder = high_rounder - WINDOW_STEP
    rounded = terms + high_rounder.view(torch.float64)
    rest = terms - (rounded - high_rounder.view(torch.float64))
    high = rounded.view(torch.int64) - high_rounder
    low = (rest + low_rounder.view(torch.float64)).view(torch.int64) - low_rounder

    finite = window != NON_FINITE
    bins.high.add_(torch.where(finite, high, ~(terms < TERM_LIMIT)).sum(0))
    bins.low.add_(torch.where(finite, low, ~(terms > -TERM_LIMIT)).sum(0))


def to_float(window: Tensor, high: Tensor, low: Tensor, dtype: torch.dtype) -> Tensor:
    """The value of counts that are already rounded to float64."""
    unit = (UNIT_BITS + window.long() * WINDOW_STEP).view(torch.float64)
    total = (high + low * 2.0**-BIN_BITS) * unit
    infinite = torch.where(high > 0, torch.where(low > 0, torch.nan, torch.inf), -torch.inf)
    total = torch.where(window == NON_FINITE, infinite, total).to(dtype)
    return total.masked_fill_((window == EMPTY) | (total == 0), 0).masked_fill_(
        total.isnan(), torch.nan
    )


def value(bins: Bins, out: Tensor) -> None:
    for block in blocks(len(out)):
        window, high, low = bins.select(block)
        out[block] = to_float(window, high.double(), low.double(), out.dtype)
