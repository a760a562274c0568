"""The number formats of `ExactSum`, and their arithmetic in plain torch.

The binary exponents are cut into fixed bins. An element keeps two neighbouring bins, its window:
the one that its largest term reaches and the one below, each as an integer count of that bin's
unit. A term's digit in a bin depends on the term alone, and integer addition is associative, so
the final window holds the same two integers in whatever order the terms came. This is the binned
summation of Demmel and Nguyen, with integer accumulators.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# A window that moves up by two or more forgets both counts. The two special windows lie that far
# from the ordinary ones, so they need no rule of their own.
EMPTY = 0  # the counts are stale, which makes a reset cheap
LOWEST = 2

_BLOCK = 1 << 22


class Format(NamedTuple):
    """The high count of window w has the unit `2 ** (bin_bits * w + unit_offset)`."""

    dtype: torch.dtype  # of the counts
    bin_bits: int
    unit_offset: int
    highest: int

    @property
    def non_finite(self) -> int:
        """In this window, high counts +inf, low counts -inf, and NaN counts as both."""
        return self.highest + 2

    @property
    def field_offset(self) -> int:
        """A term with this float64 exponent field is the first that would belong to window 0."""
        return 1023 + self.unit_offset - 1

    @property
    def unit_bits(self) -> int:
        """Window 0's unit, as the bits of a float64."""
        return (1023 + self.unit_offset) << 52

    @property
    def rounder_bits(self) -> int:
        """Adding 1.5 * 2**52 units rounds to whole units, whose number is in the low bits."""
        return self.unit_bits + (52 << 52) + (1 << 51)

    @property
    def window_step(self) -> int:
        """What those two gain from one window to the next."""
        return self.bin_bits << 52

    @property
    def term_limit(self) -> float:
        """A term of this size or more counts as infinite."""
        return 2.0 ** (self.bin_bits * (self.highest + 1) + self.unit_offset - 1)

    @property
    def largest_digit(self) -> int:
        return 1 << (self.bin_bits - 1)

    @property
    def capacity(self) -> int:
        """This many digits cannot overflow a count."""
        return torch.iinfo(self.dtype).max // self.largest_digit

    @property
    def carry_bits(self) -> int:
        return 4 * self.dtype.itemsize


WIDE = Format(torch.int64, 48, -223, 7)
COMPACT = Format(torch.int32, 20, -151, 13)


class Bins(NamedTuple):
    """Three flat tensors of one length."""

    window: Tensor
    high: Tensor
    low: Tensor

    @property
    def format(self) -> Format:
        return COMPACT if self.high.dtype == COMPACT.dtype else WIDE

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
    form = bins.format
    field = ((terms.view(torch.int64) >> 52) & 0x7FF).amax(0)
    window = ((field - form.field_offset) // form.bin_bits).clamp(min=LOWEST)
    window = torch.where(window > form.highest, form.non_finite, window).maximum(bins.window)
    move_up(bins, window.to(torch.uint8))

    high_rounder = form.rounder_bits + window * form.window_step
    low_rounder = high_rounder - form.window_step
    rounded = terms + high_rounder.view(torch.float64)
    rest = terms - (rounded - high_rounder.view(torch.float64))
    high = rounded.view(torch.int64) - high_rounder
    low = (rest + low_rounder.view(torch.float64)).view(torch.int64) - low_rounder

    finite = window != form.non_finite
    bins.high.add_(torch.where(finite, high, ~(terms < form.term_limit)).sum(0))
    bins.low.add_(torch.where(finite, low, ~(terms > -form.term_limit)).sum(0))


def to_float(form: Format, window: Tensor, high: Tensor, low: Tensor, dtype: torch.dtype) -> Tensor:
    """The value of counts that are already rounded to float64."""
    unit = (form.unit_bits + window.long() * form.window_step).view(torch.float64)
    total = (high + low * 2.0**-form.bin_bits) * unit
    infinite = torch.where(high > 0, torch.where(low > 0, torch.nan, torch.inf), -torch.inf)
    total = torch.where(window == form.non_finite, infinite, total).to(dtype)
    return total.masked_fill_((window == EMPTY) | (total == 0), 0).masked_fill_(
        total.isnan(), torch.nan
    )


def value(bins: Bins, out: Tensor) -> None:
    """`out` may be the memory of the high counts."""
    for block in blocks(len(out)):
        window, high, low = bins.select(block)
        out[block] = to_float(bins.format, window, high.double(), low.double(), out.dtype)
