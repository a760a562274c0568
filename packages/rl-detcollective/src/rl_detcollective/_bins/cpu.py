"""The functions of `reference` as vectorised CPU loops, with the same bits."""

from typing import Any

import numba
import numpy as np
from numba.extending import overload
from torch import Tensor

from .._runtime.jit import kernel
from .._runtime.memory import reinterpret
from .cpu_compact import add_run
from .formats import COMPACT, EMPTY, LOWEST, WIDE, Bins

# Elements whose state stays in the first-level cache from the check to the addition.
_BLOCK = 512
BIN_BITS = WIDE.bin_bits
HIGHEST = WIDE.highest
NON_FINITE = WIDE.non_finite
FIELD_OFFSET = WIDE.field_offset
TERM_LIMIT = WIDE.term_limit
ROUNDER_BITS = WIDE.rounder_bits
WINDOW_STEP = WIDE.window_step


def _field(term: Any) -> Any:
    """The exponent field that `term` has as a float64, read without widening it."""


@overload(_field)
def _field_by_type(term: Any) -> Any:
    def narrow(term: Any) -> Any:
        return np.int32(((reinterpret(term) >> 23) & 0xFF) + (1023 - 127))

    def wide(term: Any) -> Any:
        return np.int32((reinterpret(term) >> 52) & 0x7FF)

    return narrow if term == numba.float32 else wide


@kernel
def _digits(term: float, window: int) -> tuple[int, int]:
    high_rounder = ROUNDER_BITS + window * WINDOW_STEP
    low_rounder = high_rounder - WINDOW_STEP
    rounded = term + reinterpret(high_rounder)
    rest = term - (rounded - reinterpret(high_rounder))
    low = reinterpret(rest + reinterpret(low_rounder)) - low_rounder
    return reinterpret(rounded) - high_rounder, low


@kernel
def _moved(high: int, low: int, step: int) -> tuple[int, int]:
    return (high if step == 0 else 0), (low if step == 0 else (high if step == 1 else 0))


@kernel
def _fits(window: np.ndarray, terms: np.ndarray) -> bool:
    """Whether no window has to move, and none is high enough to have met an infinity."""
    # Sign bits are or-ed together, as a branch would keep the loop from being vectorised.
    misfit = np.int32(0)
    for i in range(len(terms)):
        room = np.int32(FIELD_OFFSET + BIN_BITS - 1 + BIN_BITS * window[i] - _field(terms[i]))
        misfit = np.int32(misfit | room | np.int32(HIGHEST - 1 - window[i]))
    return bool(misfit >= 0)


@kernel
def _add_fitting(window: np.ndarray, high: np.ndarray, low: np.ndarray, terms: np.ndarray) -> None:
    for i in range(len(terms)):
        high_digit, low_digit = _digits(np.float64(terms[i]), np.int64(window[i]))
        high[i] += high_digit
        low[i] += low_digit


@kernel
def _add_any(window: np.ndarray, high: np.ndarray, low: np.ndarray, terms: np.ndarray) -> None:
    for i in range(len(terms)):
        term = np.float64(terms[i])
        above = np.uint16(max(_field(term) - FIELD_OFFSET, LOWEST * BIN_BITS))
        needed = np.int32(above // np.uint16(BIN_BITS))
        new = np.int64(max(np.int32(NON_FINITE if needed > HIGHEST else needed), window[i]))
        old_high, old_low = _moved(high[i], low[i], new - window[i])
        high_digit, low_digit = _digits(term, new)
        if new == NON_FINITE:
            high_digit = 0 if term < TERM_LIMIT else 1
            low_digit = 0 if term > -TERM_LIMIT else 1
        window[i] = new
        high[i] = old_high + high_digit
        low[i] = old_low + low_digit


@kernel
def _add(
    window: np.ndarray, high: np.ndarray, low: np.ndarray, terms: np.ndarray, starts: np.ndarray
) -> None:
    count, runs, width = terms.shape
    for run in range(runs):
        for first in range(0, width, _BLOCK):
            last = min(first + _BLOCK, width)
            block = slice(starts[run] + first, starts[run] + last)
            windows = window[block]
            highs = high[block]
            lows = low[block]
            for term in range(count):
                values = terms[term, run, first:last]
                # Windows soon stop moving, so nearly every block takes the short way.
                if _fits(windows, values):
                    _add_fitting(windows, highs, lows, values)
                else:
                    _add_any(windows, highs, lows, values)


@kernel
def _add_compact(window: int, high: int, low: int, terms: np.ndarray, starts: np.ndarray) -> None:
    count, runs, width = terms.shape
    for run in range(runs):
        for first in range(0, width, _BLOCK):
            at = starts[run] + first
            length = min(_BLOCK, width - first)
            for term in range(count):
                values = terms.ctypes.data + 4 * ((term * runs + run) * width + first)
                add_run(values, length, window + at, high + 4 * at, low + 4 * at)


@kernel
def _move_up(window: np.ndarray, high: np.ndarray, low: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(window)):
        new = max(np.int64(target[i]), LOWEST)
        high[i], low[i] = _moved(high[i], low[i], new - window[i])
        window[i] = new


@kernel
def _to_float(count: int) -> float:
    """`float(count)` from its two halves, as AVX2 has no such conversion."""
    upper = np.int64(np.uint64(count) >> np.uint64(32)) ^ reinterpret(2.0**84 + 2.0**63)
    lower = (count & 0xFFFF_FFFF) | reinterpret(2.0**52)
    return (reinterpret(upper) - (2.0**84 + 2.0**63 + 2.0**52)) + reinterpret(lower)


@kernel
def _value(
    windows: np.ndarray, highs: np.ndarray, lows: np.ndarray, outs: np.ndarray,
    bin_bits: int, unit_bits: int, non_finite: int,
) -> None:  # fmt: skip
    # Through a buffer, since the loop would not be vectorised if it wrote over the high counts.
    results = np.empty(_BLOCK, outs.dtype)
    lower_unit = reinterpret((1023 - bin_bits) << 52)
    for first in range(0, len(outs), _BLOCK):
        block = slice(first, first + _BLOCK)
        window = windows[block]
        high = highs[block]
        low = lows[block]
        out = outs[block]
        for i in range(len(out)):
            unit = reinterpret(unit_bits + (np.int64(window[i]) * bin_bits << 52))
            upper, lower = _to_float(np.int64(high[i])), _to_float(np.int64(low[i]))
            total = (upper + lower * lower_unit) * unit
            infinite = np.nan if lower > 0 else np.inf
            infinite = infinite if upper > 0 else -np.inf
            total = infinite if window[i] == non_finite else total
            results[i] = 0.0 if window[i] == EMPTY else total
        for i in range(len(out)):
            out[i] = results[i] + out.dtype.type(0)  # a negative underflow becomes +0


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in tensors]


def move_up(bins: Bins, window: Tensor) -> None:
    _move_up(*_arrays(*bins, window))


def add(bins: Bins, terms: Tensor, starts: Tensor) -> None:
    if bins.format is COMPACT:
        _add_compact(*(part.data_ptr() for part in bins), *_arrays(terms, starts))
    else:
        _add(*_arrays(*bins, terms, starts))


def value(bins: Bins, out: Tensor) -> None:
    form = bins.format
    _value(*_arrays(*bins, out), form.bin_bits, form.unit_bits, form.non_finite)
