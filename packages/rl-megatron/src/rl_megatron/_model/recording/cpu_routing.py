"""The torch operators that route a mixture's tokens, as native calls on contiguous tensors.

Each translation takes the tensor that an index out of range sets, the operator's result, and its
arguments. It returns None for a use that it does not cover.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from rl_megatron._model.kernels.cpu_rows import RowKernel, helper, row_kernel, row_of
from rl_megatron._model.recording.cpu_calls import NativeCall


def _call(kernel: RowKernel, rows: int, tensors: list[Tensor], *numbers: Any) -> NativeCall | None:
    if not all(x.is_contiguous() and x.numel() for x in tensors):
        return None
    entry, job, wanted = kernel.prepare(rows, tensors, *numbers)
    return NativeCall(entry, bytes(job), wanted)


def _are_integer_vectors(*tensors: Any) -> bool:
    return all(isinstance(x, Tensor) and x.dtype == torch.int64 and x.dim() == 1 for x in tensors)


def _is_last(axis: int, x: Tensor) -> bool:
    return x.dim() > 0 and axis in (-1, x.dim() - 1)


def _sort(
    _: Tensor, out: Any, x: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
) -> NativeCall | None:
    # Unless it is stable, torch does not say which of 0 and -0 comes first.
    if not _is_last(dim, x) or not (
        x.dtype == torch.int64 or (stable and x.dtype == torch.float32)
    ):
        return None
    return _call(_sort_rows, x.shape[:-1].numel(), [x, *out], x.shape[-1], descending)


def _amax(_: Tensor, out: Tensor, x: Tensor, dims: Any = (), *__: Any) -> NativeCall | None:
    if x.dtype != torch.float32 or len(dims) != 1 or not _is_last(dims[0], x):
        return None
    return _call(_largest, out.numel(), [x, out], x.shape[-1])


def _gather(fault: Tensor, out: Tensor, x: Tensor, dim: int, picks: Tensor) -> NativeCall | None:
    is_plain = x.dtype in (torch.float32, torch.int64) and picks.dtype == torch.int64
    if not is_plain or x.dim() != 2 or not _is_last(dim, x):
        return None
    return _call(_pick, len(picks), [out, x, picks, fault], x.shape[1], picks.shape[1])


def _scatter(adds: bool) -> Callable[..., NativeCall | None]:
    def translate(fault: Tensor, out: Tensor, _: Tensor, dim: int, *given: Any) -> Any:
        is_plain = len(given) == 2 and _are_integer_vectors(out, *given)
        return _call(_put, 1, [out, *given, fault], adds) if is_plain else None

    return translate


def _mark(
    fault: Tensor, out: Tensor, _: Tensor, dim: int, picks: Tensor, value: Any
) -> NativeCall | None:
    is_plain = out.dtype == torch.float32 and picks.dtype == torch.int64
    if not is_plain or out.dim() != 2 or not _is_last(dim, out):
        return None
    sizes = out.shape[1], picks.shape[1]
    return _call(_set, len(picks), [out, picks, fault], *sizes, float(value))


def _cumsum(_: Tensor, out: Tensor, x: Tensor, dim: int) -> NativeCall | None:
    return _call(_running_total, 1, [x, out]) if _are_integer_vectors(x, out) else None


def _floor_divide(_: Tensor, out: Tensor, x: Tensor, divisor: Any) -> NativeCall | None:
    is_plain = _are_integer_vectors(x) and type(divisor) is int and divisor > 0
    return _call(_divide, len(x), [x, out], divisor) if is_plain else None


TRANSLATIONS: dict[str, Callable[..., NativeCall | None]] = {
    "amax.default": _amax,
    "cumsum.default": _cumsum,
    "floor_divide.default": _floor_divide,
    "gather.default": _gather,
    "index_add_.default": _scatter(adds=True),
    "scatter_.src": _scatter(adds=False),
    "scatter_.value": _mark,
    "sort.default": _sort,
    "sort.stable": _sort,
}


@helper
def _is_below(a: Any, b: Any) -> bool:
    """As torch sorts, with NaN above all numbers."""
    return a < b or (a == a and b != b)


@row_kernel
def _sort_rows(
    first: int, end: int, xs: ndarray, values: ndarray, orders: ndarray, width: int, descends: int
) -> None:
    """A stable merge sort. numba's own takes several seconds to compile."""
    merged = np.empty(width, np.int64)
    for row in range(first, end):
        x = row_of(xs, row, width)
        order = row_of(orders, row, width)
        for i in range(width):
            order[i] = i
        run = 1
        while run < width:
            for start in range(0, width, 2 * run):
                left = start
                right = middle = min(start + run, width)
                stop = min(start + 2 * run, width)
                for i in range(start, stop):
                    takes_right = left == middle
                    if left < middle and right < stop:
                        a, b = x[order[left]], x[order[right]]
                        takes_right = _is_below(a, b) if descends else _is_below(b, a)
                    merged[i] = order[right if takes_right else left]
                    right += takes_right
                    left += not takes_right
            for i in range(width):
                order[i] = merged[i]
            run *= 2
        for i in range(width):
            values[row * width + i] = x[order[i]]


@row_kernel
def _largest(first: int, end: int, x: ndarray, out: ndarray, width: int) -> None:
    for row in range(first, end):
        best = x[row * width]
        for i in range(row * width, (row + 1) * width):
            best = x[i] if _is_below(best, x[i]) else best
        out[row] = best


@row_kernel
def _pick(
    first: int, end: int, out: ndarray, x: ndarray, picks: ndarray, fault: ndarray, width: int,
    count: int,
) -> None:  # fmt: skip
    for i in range(first * count, end * count):
        if 0 <= picks[i] < width:
            out[i] = x[i // count * width + picks[i]]
        else:
            fault[0] = 1


@row_kernel
def _put(
    first: int, end: int, out: ndarray, places: ndarray, x: ndarray, fault: ndarray, adds: int
) -> None:
    for i in range(len(places)):
        if 0 <= places[i] < len(out):
            out[places[i]] = x[i] + adds * out[places[i]]
        else:
            fault[0] = 1


@row_kernel
def _set(
    first: int, end: int, out: ndarray, picks: ndarray, fault: ndarray, width: int, count: int,
    value: float,
) -> None:  # fmt: skip
    for i in range(first * count, end * count):
        if 0 <= picks[i] < width:
            out[i // count * width + picks[i]] = value
        else:
            fault[0] = 1


@row_kernel
def _running_total(first: int, end: int, x: ndarray, out: ndarray) -> None:
    total = 0
    for i in range(len(x)):
        total += x[i]
        out[i] = total


@row_kernel
def _divide(first: int, end: int, x: ndarray, out: ndarray, divisor: int) -> None:
    for i in range(first, end):
        out[i] = x[i] // divisor
