"""The number formats of `ExactSum`.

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

BLOCK = 1 << 22


class BinFormat(NamedTuple):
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


WIDE = BinFormat(torch.int64, 48, -223, 7)
COMPACT = BinFormat(torch.int32, 20, -151, 13)


class Bins(NamedTuple):
    """Each element's window and its two counts, as flat tensors of one length."""

    window: Tensor
    high: Tensor
    low: Tensor

    @property
    def format(self) -> BinFormat:
        return COMPACT if self.high.dtype == COMPACT.dtype else WIDE

    def select(self, index: slice | Tensor) -> "Bins":
        return Bins(self.window[index], self.high[index], self.low[index])


def blocks(size: int) -> Iterator[slice]:
    """Stretches of a sum that are short enough for temporaries not to matter."""
    return (slice(first, first + BLOCK) for first in range(0, size, BLOCK))
