"""The kernels on a CPU. Each takes a range of rows, its tensors as flat arrays, and its numbers.

LLVM vectorises the loops. Without `fastmath` it neither reorders nor fuses, so a loop's tail is
rounded as its body, and one processor rounds as another.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy import float32, int32, ndarray
from torch import Tensor

from rl_megatron._model.kernels import HASH_FACTOR, SUM_BLOCK

# rl-megatron always comes with rl-ppo-fused, so it needs no copy of the kernel runtime.
from rl_ppo_fused._runtime import jit, threads
from rl_ppo_fused._runtime.exp import clamped_exp
from rl_ppo_fused._runtime.memory import reinterpret

# Below this many elements, waking the threads takes longer than they save.
_LEAST_SHARED = 1 << 17
_KERNELS: dict[str, Callable[..., None]] = {}
_helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)


def run(name: str, rows: int, tensors: tuple[Tensor, ...], *numbers: float) -> None:
    kernel = _KERNELS[name]
    arrays = [_flat(tensor) for tensor in tensors]
    if arrays[0].size < _LEAST_SHARED or torch.get_num_threads() == 1:
        kernel(0, rows, *arrays, *numbers)
        return
    kernel(0, 0, *arrays, *numbers)  # compiles here, where an error can be raised
    count = torch.get_num_threads()
    shares = [(rows * i // count, rows * (i + 1) // count) for i in range(count)]
    # The threads share this iterator under the GIL, which a kernel releases while it runs.
    unclaimed = iter(shares)

    def work(_: object) -> None:
        for first, end in unclaimed:
            kernel(first, end, *arrays, *numbers)

    threads.run(threads.NativeFunction(work), None, count)


def _flat(x: Tensor) -> ndarray:
    x = x.detach() if x.requires_grad else x
    # NumPy has no bfloat16, so it goes as its bits.
    return (x.view(torch.uint16) if x.dtype is torch.bfloat16 else x).numpy().ravel()


def _kernel(function: Callable[..., None]) -> Callable[..., None]:
    _KERNELS[function.__name__] = jit.kernel(function)
    return function


def _wide(stored: Any) -> Any:
    """An array's element as float32. bfloat16 is stored as its bits."""


def _narrow(value: Any, like: Any) -> Any:
    """A float32 as an element of the array `like`, rounded to the nearest."""


@overload(_wide)
def _wide_by_type(stored: Any) -> Any:
    def from_bits(stored: Any) -> Any:
        return reinterpret(int32(int32(stored) << 16))

    def unchanged(stored: Any) -> Any:
        return stored

    return from_bits if stored == numba.uint16 else unchanged


@overload(_narrow)
def _narrow_by_type(value: Any, like: Any) -> Any:
    def to_bits(value: Any, like: Any) -> Any:
        bits = reinterpret(value)
        # Ties go to even. The carry could turn a NaN into infinity, so NaN is set apart.
        rounded = int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return np.uint16(rounded if value == value else 0x7FC0)

    def unchanged(value: Any, like: Any) -> Any:
        return value

    return to_bits if like.dtype == numba.uint16 else unchanged


@_helper
def _row(x: ndarray, row: int, width: int) -> ndarray:
    return x[row * width : (row + 1) * width]


@_helper
def _dot_scratch(width: int) -> ndarray:
    """Room for half of the power of two that `_dot` pads a row to."""
    half = 1
    while 2 * half < width:
        half *= 2
    return np.empty(half, float32)


@numba.njit(error_model="numpy", no_cpython_wrapper=True, _nrt=False)
def _dot(x: ndarray, y: ndarray, sums: ndarray) -> float32:
    """Adds the upper half of the products to the lower, in turn: one order at any vector width."""
    # Unsigned, or numba's check for a negative index would keep the loops from being vectorised.
    half = np.uint64(len(sums))
    for i in range(half):
        sums[i] = _wide(x[i]) * _wide(y[i])
    for i in range(np.uint64(len(x)) - half):
        sums[i] += _wide(x[half + i]) * _wide(y[half + i])
    while half > 1:
        half >>= np.uint64(1)
        for i in range(half):
            sums[i] += sums[half + i]
    return sums[0] + float32(0)  # -0 becomes 0, as it would if the padding were added


@_helper
def _sigmoid(x: float32) -> float32:
    e = clamped_exp(-abs(x))
    return (e if x < 0 else float32(1)) / (e + float32(1))


@_kernel
def normalize(
    first: int, end: int, xs: ndarray, gain: ndarray, outs: ndarray, width: int, eps: float
) -> None:
    sums = _dot_scratch(width)
    for row in range(first, end):
        x = _row(xs, row, width)
        out = _row(outs, row, width)
        scale = float32(1) / np.sqrt(_dot(x, x, sums) / float32(width) + float32(eps))
        for i in range(width):
            # Rounded before the gain too, as `transformers` does in bfloat16.
            out[i] = _narrow(_wide(_narrow(_wide(x[i]) * scale, x)) * _wide(gain[i]), x)


@_kernel
def normalize_backward(
    first: int, end: int, xs: ndarray, gain: ndarray, grads: ndarray, outs: ndarray,
    terms: ndarray, width: int, eps: float,
) -> None:  # fmt: skip
    sums = _dot_scratch(width)
    for row in range(first, end):
        x = _row(xs, row, width)
        grad = _row(grads, row, width)
        out = _row(outs, row, width)
        term = _row(terms, row, width)
        scale = float32(1) / np.sqrt(_dot(x, x, sums) / float32(width) + float32(eps))
        for i in range(width):
            term[i] = _wide(grad[i]) * (_wide(x[i]) * scale)
        along = _dot(term, gain, sums) / float32(width) * scale
        for i in range(width):
            out[i] = _narrow((_wide(grad[i]) * _wide(gain[i]) - _wide(x[i]) * along) * scale, x)


@_kernel
def gate(
    first: int, end: int, xs: ndarray, outs: ndarray, width: int, slope: float, bend: float
) -> None:
    for row in range(first, end):
        gates = _row(xs, 2 * row, width)
        ups = _row(xs, 2 * row + 1, width)
        out = _row(outs, row, width)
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
        given = _row(grads, row, width)
        out = _row(outs, row, width)
        for i in range(width):
            x = _wide(gates[i])
            up = _wide(ups[i])
            grad = _wide(given[i])
            curve = float32(bend) * x * x
            sigmoid = _sigmoid(x * (float32(slope) + curve))
            active = x * sigmoid
            steepness = float32(slope) + float32(3) * curve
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
            row = _row(rows, places[at], width)
            weight = weights[at]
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
    sums = _dot_scratch(width)
    for at in range(first * count, end * count):
        grad = _row(grads, at // count, width)
        out = _row(grad_rows, places[at], width)
        grad_weights[at] = _dot(grad, _row(rows, places[at], width), sums)
        weight = weights[at]
        for i in range(width):
            out[i] = _narrow(_wide(grad[i]) * weight, out)


@_kernel
def rotate(
    first: int, end: int, xs: ndarray, angles: ndarray, outs: ndarray, half: int, heads: int,
    direction: float,
) -> None:  # fmt: skip
    for token in range(first, end):
        cosines, sines = _row(angles, 2 * token, half), _row(angles, 2 * token + 1, half)
        # A row here is half a head, and `row ^ 1` is the other half.
        for row in range(2 * token * heads, 2 * (token + 1) * heads):
            own = _row(xs, row, half)
            other = _row(xs, row ^ 1, half)
            out = _row(outs, row, half)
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
    # Unsigned, or numba's check for a negative index would keep the loop from being vectorised.
    for i in range(np.uint64(first), np.uint64(end)):
        grad = grads[i] * float32(grad_scale)
        new_mean = mean[i] * float32(beta1) + grad * float32(gain1)
        new_square = square[i] * float32(beta2) + grad * grad * float32(gain2)
        change = new_mean / (np.sqrt(new_square) * float32(unbias) + float32(eps))
        master[i] = master[i] * float32(keep) - change * float32(rate)
        mean[i] = new_mean
        square[i] = new_square


@_kernel
def squares(first: int, end: int, xs: ndarray, out: ndarray, size: int, exponent: int) -> None:
    scale = reinterpret((1023 + exponent) << 52)
    for block in range(first, end):
        x = _row(xs, block, SUM_BLOCK)
        total = 0
        for i in range(len(x)):
            scaled = np.float64(x[i]) * scale
            # Adding 2**52 rounds to a whole number in the low bits. Integers add up in any order.
            total += reinterpret(scaled * scaled + 2.0**52) - reinterpret(2.0**52)
        out[block] = total


@_kernel
def hashes(first: int, end: int, xs: ndarray, out: ndarray, size: int) -> None:
    for block in range(first, end):
        x = _row(xs, block, SUM_BLOCK)
        total = np.int64(0)
        for i in range(len(x)):
            mixed = np.int64(reinterpret(x[i])) * HASH_FACTOR
            total += mixed ^ (mixed >> 29)  # or the sum would be linear, and changes could cancel
        out[block] = total
