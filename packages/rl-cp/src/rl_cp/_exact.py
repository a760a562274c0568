"""Sums in which no addition rounds, so that the order of their terms cannot matter.

Each sum is a row of cells. Rows from different ranks are added cell by cell, and only then read.

- float64: a term is a whole multiple of 2**-1074. That integer is cut into 32-bit digits, and each
  digit is added to an int64 cell, which has room for 2**31 terms. Three more cells count +inf,
  -inf and NaN.
- float32, several times quicker: terms are sorted into float64 cells by exponent, four exponents
  to a cell. They then span 27 of the cell's 53 bits, which leaves room for 2**26 terms.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from ._memory import tiles

MAX_FLOAT32_TERMS = 2**26

_FLOAT32_CELLS = 64
_DIGITS = 66
_CELLS = _DIGITS + 3
_DIGIT_BITS = 32
_DIGIT_MASK = 2**_DIGIT_BITS - 1
_STEP_EXPONENT = -1074
_PEELED_TERMS = 2**15  # Two rows of this many float64 stay in the cache.
_LEAST_PEELED = 2.0**-900  # Below it a digit's unit could be subnormal.


def accumulate(terms: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    """Add each float32 or float64 `terms[i]` to row `rows[i]` of a new `[num_rows, cells]`."""
    if terms.dtype == torch.float32:
        add = _add_float32
        cells = terms.new_zeros((num_rows, _FLOAT32_CELLS), dtype=torch.float64)
    else:
        add = _add_float64
        cells = terms.new_zeros((num_rows, _CELLS), dtype=torch.int64)
    for tile in tiles(terms, rows):
        add(cells.view(-1), *tile)
    return cells


def accumulate_each(rows: Sequence[Tensor]) -> Tensor:
    """`accumulate` for a few float64 rows, of any lengths, that are each one sum."""
    if not rows[0].is_cpu:
        index = [torch.full_like(row, i, dtype=torch.int64) for i, row in enumerate(rows)]
        return accumulate(torch.cat(list(rows)), torch.cat(index), len(rows))
    cells = np.zeros((len(rows), _CELLS), np.int64)
    with np.errstate(under="ignore"):
        for own_cells, row in zip(cells, rows, strict=True):
            terms = row.detach().numpy()
            for start in range(0, len(terms), _PEELED_TERMS):
                _peel(own_cells, terms[start : start + _PEELED_TERMS].copy())
    return torch.from_numpy(cells)


def _peel(cells: np.ndarray, rest: np.ndarray) -> None:
    """Fill one row as `_add_float64` would, a digit of all terms at a time, from the highest down.

    Real terms span only a few digits, so this beats scattering. It has to look at the values to
    know which, and on a GPU that would make the host wait.
    """
    digits = np.empty_like(rest)
    while (largest := float(np.abs(rest, out=digits).max())) != 0:
        if not _LEAST_PEELED < largest < math.inf:  # NaN too
            terms = torch.from_numpy(rest)
            _add_float64(torch.from_numpy(cells), terms, torch.zeros_like(terms, dtype=torch.int64))
            return
        place = (math.frexp(largest)[1] - 1 - _STEP_EXPONENT) // _DIGIT_BITS
        unit = math.ldexp(1, _DIGIT_BITS * place + _STEP_EXPONENT)
        # Nothing here rounds: the factors are powers of two, and the sum stays under 2**53.
        np.trunc(np.multiply(rest, 1 / unit, out=digits), out=digits)
        cells[place] += int(digits.sum())
        rest -= np.multiply(digits, unit, out=digits)


def _add_float32(cells: Tensor, terms: Tensor, rows: Tensor) -> None:
    # The top six of the eight exponent bits choose the cell.
    cell = (terms.view(torch.int32) >> 25).bitwise_and_(_FLOAT32_CELLS - 1).long()
    cells.scatter_add_(0, cell.add_(rows, alpha=_FLOAT32_CELLS), terms.double())


def _add_float64(cells: Tensor, terms: Tensor, rows: Tensor) -> None:
    bits = terms.view(torch.int64)
    negative = (bits < 0).long()
    exponent, fraction = (bits >> 52) & 0x7FF, bits & (2**52 - 1)
    finite = (exponent != 0x7FF).long()
    # Subnormals have no implicit leading 1, and share the lowest normal exponent's place.
    significand = fraction | (exponent.clamp(max=1) << 52)
    place = (exponent - 1).clamp_(min=0)
    shift = place & (_DIGIT_BITS - 1)
    upper = significand >> (_DIGIT_BITS - shift)
    sign = (1 - 2 * negative) * finite
    first_cell = rows * _CELLS + place // _DIGIT_BITS
    # 53 bits at any shift touch at most three digits.
    for i, digit in enumerate((significand << shift, upper, upper >> _DIGIT_BITS)):
        cells[i:].scatter_add_(0, first_cell, (digit & _DIGIT_MASK) * sign)
    # Which of +inf, -inf and NaN a term is. Finite terms add 0 there.
    counter = rows * _CELLS + _DIGITS + torch.where(fraction == 0, negative, 2)
    cells.scatter_add_(0, counter, 1 - finite)


def carry(cells: Tensor) -> Tensor:
    """Move each integer digit's excess up, in place, which makes room for more terms."""
    lower = cells[:, : _DIGITS - 1]
    excess = lower >> _DIGIT_BITS
    lower &= _DIGIT_MASK
    cells[:, 1:_DIGITS] += excess
    return cells


def to_float64(cells: Tensor) -> Tensor:
    """Each row's sum, by element-wise additions in an order that no other row affects."""
    parts = cells if cells.is_floating_point() else _digit_values(cells)
    while parts.shape[1] > 1:
        if parts.shape[1] % 2:
            parts = torch.nn.functional.pad(parts, (0, 1))
        parts = parts[:, 0::2] + parts[:, 1::2]
    return parts[:, 0].masked_fill(parts[:, 0].isnan(), math.nan)  # one NaN, whatever came in


def _digit_values(cells: Tensor) -> Tensor:
    places = torch.arange(_DIGITS, device=cells.device) * _DIGIT_BITS + _STEP_EXPONENT
    root = ((places // 2 + 1023) << 52).view(torch.float64)  # 2**places is not always normal
    parts = cells.double()
    parts[:, :_DIGITS].mul_(root).mul_(root)
    for cell, value in enumerate((math.inf, -math.inf, math.nan), start=_DIGITS):
        parts[:, cell].masked_fill_(cells[:, cell] > 0, value)
    return parts


def to_fraction(cells: list[int]) -> Fraction | float:
    """One integer row's sum with no rounding at all; a float only if it is infinite or NaN."""
    *digits, up, down, invalid = cells
    if invalid or (up and down):
        return math.nan
    if up or down:
        return math.inf if up else -math.inf
    steps = sum(digit << (_DIGIT_BITS * place) for place, digit in enumerate(digits))
    return Fraction(steps, 2**-_STEP_EXPONENT)
