"""Sums kept as integers, so that the order of their terms cannot matter.

A float is an integer multiple of its format's smallest step. That integer is cut into 32-bit
digits, and each digit is added into an int64 cell. A row of cells takes 2**31 terms without
rounding or overflow. Its last three cells count +inf, -inf and NaN.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

_DIGIT_BITS = 32
_DIGIT_MASK = 2**_DIGIT_BITS - 1


@dataclass(frozen=True)
class Format:
    floats: torch.dtype
    bits: torch.dtype
    exponent_bits: int
    fraction_bits: int

    @property
    def term_digits(self) -> int:
        """How many digits one term can touch."""
        return math.ceil(self.fraction_bits / _DIGIT_BITS) + 1

    @property
    def digits(self) -> int:
        return 2**self.exponent_bits // _DIGIT_BITS + self.term_digits - 1

    @property
    def cells(self) -> int:
        return self.digits + 3

    @property
    def step_exponent(self) -> int:
        return 2 - 2 ** (self.exponent_bits - 1) - self.fraction_bits


SINGLE = Format(torch.float32, torch.int32, exponent_bits=8, fraction_bits=23)
DOUBLE = Format(torch.float64, torch.int64, exponent_bits=11, fraction_bits=52)


def accumulate(terms: Tensor, rows: Tensor | int, num_rows: int, form: Format) -> Tensor:
    """The cells, `[num_rows, form.cells]`, after adding each term to its row."""
    bits = terms.to(form.floats).contiguous().view(form.bits).long()
    negative = bits < 0
    exponent = (bits >> form.fraction_bits) & (2**form.exponent_bits - 1)
    fraction = bits & (2**form.fraction_bits - 1)
    finite = exponent != 2**form.exponent_bits - 1
    significand = fraction | (exponent.clamp(max=1) << form.fraction_bits)
    place = (exponent - 1).clamp_(min=0)
    shift = place & (_DIGIT_BITS - 1)
    sign = (1 - 2 * negative) * finite
    first_cell = rows * form.cells + place // _DIGIT_BITS

    cells = bits.new_zeros(num_rows * form.cells)
    cells.scatter_add_(
        0, first_cell.flatten(), ((significand << shift & _DIGIT_MASK) * sign).flatten()
    )
    rest = significand >> (_DIGIT_BITS - shift)
    for digit in range(1, form.term_digits):
        cells[digit:].scatter_add_(0, first_cell.flatten(), ((rest & _DIGIT_MASK) * sign).flatten())
        rest >>= _DIGIT_BITS
    counter = rows * form.cells + form.digits + torch.where(fraction == 0, negative.long(), 2)
    cells.scatter_add_(0, counter.flatten(), (~finite).long().flatten())
    return cells.view(num_rows, form.cells)


def to_float64(cells: Tensor, form: Format) -> Tensor:
    """Each row's sum, by element-wise additions in an order that no other row affects."""
    places = torch.arange(form.digits, device=cells.device) * _DIGIT_BITS + form.step_exponent
    # Two factors, because the smallest step of float64 is not a normal number.
    half = places // 2
    parts = cells[:, : form.digits] * _power_of_two(half) * _power_of_two(places - half)
    while parts.shape[1] > 1:
        parts = torch.nn.functional.pad(parts, (0, parts.shape[1] % 2))
        parts = parts[:, 0::2] + parts[:, 1::2]
    up, down, invalid = (cells[:, form.digits :] > 0).unbind(1)
    total = parts[:, 0].masked_fill(up, math.inf).masked_fill(down, -math.inf)
    return total.masked_fill(invalid | (up & down), math.nan)


def to_fraction(cells: list[int], form: Format) -> Fraction | float:
    """One row's sum with no rounding at all; a float only if it is infinite or NaN."""
    *digits, up, down, invalid = cells
    if invalid or (up and down):
        return math.nan
    if up or down:
        return math.inf if up else -math.inf
    steps = sum(digit << (_DIGIT_BITS * place) for place, digit in enumerate(digits))
    return Fraction(steps, 2**-form.step_exponent)


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 1023) << 52).view(torch.float64)
