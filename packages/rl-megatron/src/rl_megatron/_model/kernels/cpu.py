"""The kernels on a CPU. Each takes a range of rows, its tensors as flat arrays, and its numbers.

LLVM vectorises the loops. Without `fastmath` it rounds a loop's tail exactly as its body.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic, overload
from numpy import float32, int32, ndarray
from torch import Tensor

from rl_megatron._model.kernels import HASH_FACTOR, SUM_BLOCK

# Below this many elements, waking the threads takes longer than they save.
_LEAST_SHARED = 1 << 17
_KERNELS: dict[str, Callable[..., None]] = {}
_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)


def run(name: str, rows: int, tensors: tuple[Tensor, ...], *numbers: float) -> None:
    kernel, arrays = _KERNELS[name], [_flat(tensor) for tensor in tensors]
    if arrays[0].size < _LEAST_SHARED or torch.get_num_threads() == 1 or _openmp() is None:
        kernel(0, rows, *arrays, *numbers)
        return
    kernel(0, 0, *arrays, *numbers)  # compiles here, where an error can be raised
    threads = torch.get_num_threads()
    shares = [(rows * i // threads, rows * (i + 1) // threads) for i in range(threads)]
    unclaimed = iter(shares)

    def work(_: object) -> None:
        for first, end in unclaimed:
            kernel(first, end, *arrays, *numbers)

    _openmp()(_Worker(work), None, threads, 0)


def _flat(x: Tensor) -> ndarray:
    x = x.detach() if x.requires_grad else x
    return (x.view(torch.uint16) if x.dtype is torch.bfloat16 else x).numpy().ravel()


@functools.cache
def _openmp() -> Any:
    """Starts torch's own threads: they spin after each operation, and would starve any others."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # noqa: SLF001 (torch's)


def _kernel(function: Callable[..., None]) -> Callable[..., None]:
    compiler = functools.partial(numba.njit, nogil=True, error_model="numpy")
    try:
        _KERNELS[function.__name__] = compiler(cache=True)(function)
    except RuntimeError:  # nowhere to write the cache, as in a read-only image
        _KERNELS[function.__name__] = compiler()(function)
    return function


@intrinsic
def _recast(_: Any, number: Any) -> Any:
    """A float's bits as an integer, or the reverse."""
    pairs = [(numba.float32, numba.int32), (numba.float64, numba.int64)]
    result = dict(pairs + [pair[::-1] for pair in pairs])[number]
    return result(number), lambda c, b, _, args: b.bitcast(args[0], c.get_value_type(result))


def _wide(stored: Any) -> Any:
    """An array's element as float32. bfloat16 is stored as its bits."""


def _narrow(value: Any, like: Any) -> Any:
    """A float32 as an element of the array `like`, rounded to the nearest."""


@overload(_wide)
def _wide_by_type(stored: Any) -> Any:
    def from_bits(stored: Any) -> Any:
        return _recast(int32(int32(stored) << 16))

    def unchanged(stored: Any) -> Any:
        return stored

    return from_bits if stored == numba.uint16 else unchanged


@overload(_narrow)
def _narrow_by_type(value: Any, like: Any) -> Any:
    def to_bits(value: Any, like: Any) -> Any:
        bits = _recast(value)
        rounded = int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return np.uint16(rounded if value == value else 0x7FC0)

    def unchanged(value: Any, like: Any) -> Any:
        return value

    return to_bits if like.dtype == numba.uint16 else unchanged


@_helper
def _row(x: ndarray, row: int, width: int) -> ndarray:
    return x[row * width : (row + 1) * width]


@numba.njit(fastmath={"reassoc"}, no_cpython_wrapper=True)
def _dot(x: ndarray, y: ndarray) -> float32:
    """The compiler picks the order, once for all rows of a width."""
    total = float32(0)
    for i in range(len(x)):
        total += _wide(x[i]) * _wide(y[i])
    return total


@_helper
def _sigmoid(x: float32) -> float32:
    """With `exp(-x)` as `2**n * exp(rest)`. The library's own `exp` does not vectorise."""
    power = float32(87) if x < float32(-87) else (float32(-87) if x > float32(87) else -x)
    rounded = power * float32(1.4426950408889634) + float32(1.5 * 2**23)
    n = rounded - float32(1.5 * 2**23)
    rest = power - n * float32(0.693359375) + n * float32(2.1219444005469057e-4)
    series = (rest * float32(1 / 5040) + float32(1 / 720)) * rest + float32(1 / 120)
    series = ((series * rest + float32(1 / 24)) * rest + float32(1 / 6)) * rest + float32(1 / 2)
    series = (series * rest + float32(1)) * rest + float32(1)
    scale = _recast(int32((_recast(rounded) + 127) << 23))
    return float32(0 if x < float32(-87) else 1) / (float32(1) + series * scale)


@_kernel
def normalize(
    first: int, end: int, xs: ndarray, gain: ndarray, outs: ndarray, width: int, eps: float
) -> None:
    for row in range(first, end):
        x, out = _row(xs, row, width), _row(outs, row, width)
        scale = float32(1) / np.sqrt(_dot(x, x) / float32(width) + float32(eps))
        for i in range(width):
            out[i] = _narrow(_wide(_narrow(_wide(x[i]) * scale, x)) * _wide(gain[i]), x)


@_kernel
def normalize_backward(
    first: int, end: int, xs: ndarray, gain: ndarray, grads: ndarray, outs: ndarray,
    terms: ndarray, width: int, eps: float,
) -> None:  # fmt: skip
    for row in range(first, end):
        x, grad = _row(xs, row, width), _row(grads, row, width)
        out, term = _row(outs, row, width), _row(terms, row, width)
        scale = float32(1) / np.sqrt(_dot(x, x) / float32(width) + float32(eps))
        for i in range(width):
            term[i] = _wide(grad[i]) * (_wide(x[i]) * scale)
        along = _dot(term, gain) / float32(width) * scale
        for i in range(width):
            out[i] = _narrow((_wide(grad[i]) * _wide(gain[i]) - _wide(x[i]) * along) * scale, x)


@_kernel
def gate(
    first: int, end: int, xs: ndarray, outs: ndarray, width: int, slope: float, bend: float
) -> None:
    for row in range(first, end):
        gates, ups, out = (
            _row(xs, 2 * row, width),
            _row(xs, 2 * row + 1, width),
            _row(outs, row, width),
        )
        for i in range(width):
            x = _wide(gates[i])
            sigmoid = _sigmoid(x * (float32(slope) + float32(bend) * x * x))
            out[i] = _narrow(x * sigmoid * _wide(ups[i]), out)


@_kernel
def gate_backward(
    first: int, end: int, xs: ndarray, grads: ndarray, grad_xs: ndarray, outs: ndarray, width: int,
    slope: float, bend: float,
) -> None:  # fmt: skip
    for row in range(first, end):
        gates, ups = _row(xs, 2 * row, width), _row(xs, 2 * row + 1, width)
        grad_gate, grad_up = _row(grad_xs, 2 * row, width), _row(grad_xs, 2 * row + 1, width)
        given, out = _row(grads, row, width), _row(outs, row, width)
        for i in range(width):
            x, up, grad = _wide(gates[i]), _wide(ups[i]), _wide(given[i])
            curve = float32(bend) * x * x
            sigmoid = _sigmoid(x * (float32(slope) + curve))
            active, steepness = x * sigmoid, float32(slope) + float32(3) * curve
            rise = (float32(1) - sigmoid) * active * steepness + sigmoid
            grad_gate[i] = _narrow(rise * up * grad, out)
            grad_up[i] = _narrow(active * grad, out)
            out[i] = _narrow(active * up, out)


@_kernel
def combine(
    first: int, end: int, rows: ndarray, weights: ndarray, places: ndarray, outs: ndarray,
    width: int, count: int,
) -> None:  # fmt: skip
    total = np.empty(width, float32)
    for token in range(first, end):
        for i in range(width):
            total[i] = 0
        for at in range(token * count, (token + 1) * count):
            row, weight = _row(rows, places[at], width), weights[at]
            for i in range(width):
                total[i] += _wide(row[i]) * weight
        out = _row(outs, token, width)
        for i in range(width):
            out[i] = _narrow(total[i], out)


@_kernel
def combine_backward(
    first: int, end: int, rows: ndarray, weights: ndarray, places: ndarray, grads: ndarray,
    grad_rows: ndarray, grad_weights: ndarray, width: int, count: int,
) -> None:  # fmt: skip
    for at in range(first * count, end * count):
        grad, out = _row(grads, at // count, width), _row(grad_rows, places[at], width)
        grad_weights[at], weight = _dot(grad, _row(rows, places[at], width)), weights[at]
        for i in range(width):
            out[i] = _narrow(_wide(grad[i]) * weight, out)


@_kernel
def rotate(
    first: int, end: int, xs: ndarray, angles: ndarray, outs: ndarray, half: int, heads: int,
    direction: float,
) -> None:  # fmt: skip
    for token in range(first, end):
        cosines, sines = _row(angles, 2 * token, half), _row(angles, 2 * token + 1, half)
        for row in range(2 * token * heads, 2 * (token + 1) * heads):
            own, other, out = _row(xs, row, half), _row(xs, row ^ 1, half), _row(outs, row, half)
            sign = float32(direction if row % 2 else -direction)
            for i in range(half):
                out[i] = _narrow(
                    _wide(own[i]) * cosines[i] + _wide(other[i]) * sines[i] * sign, out
                )


@_kernel
def adam(
    first: int, end: int, master: ndarray, grads: ndarray, mean: ndarray, square: ndarray,
    grad_scale: float, beta1: float, gain1: float, beta2: float, gain2: float, rate: float,
    unbias: float, eps: float, keep: float,
) -> None:  # fmt: skip
    for i in range(np.uint64(first), np.uint64(end)):
        grad = grads[i] * float32(grad_scale)
        new_mean = mean[i] * float32(beta1) + grad * float32(gain1)
        new_square = square[i] * float32(beta2) + grad * grad * float32(gain2)
        change = new_mean / (np.sqrt(new_square) * float32(unbias) + float32(eps))
        master[i] = master[i] * float32(keep) - change * float32(rate)
        mean[i], square[i] = new_mean, new_square


@_kernel
def squares(first: int, end: int, xs: ndarray, out: ndarray, size: int, exponent: int) -> None:
    scale = _recast((1023 + exponent) << 52)
    for block in range(first, end):
        x, total = _row(xs, block, SUM_BLOCK), 0
        for i in range(len(x)):
            scaled = np.float64(x[i]) * scale
            total += _recast(scaled * scaled + 2.0**52) - _recast(2.0**52)
        out[block] = total


@_kernel
def hashes(first: int, end: int, xs: ndarray, out: ndarray, size: int) -> None:
    for block in range(first, end):
        x, total = _row(xs, block, SUM_BLOCK), np.int64(0)
        for i in range(len(x)):
            mixed = np.int64(_recast(x[i])) * HASH_FACTOR
            total += mixed ^ (mixed >> 29)  # or the sum would be linear, and changes could cancel
        out[block] = total
