"""The kernels on a CPU. Each takes a range of rows, its tensors as flat arrays, and its numbers."""

from collections.abc import Callable

import numpy as np
from numpy import float32, ndarray
from torch import Tensor

from rl_megatron._model.kernels import HASH_FACTOR, SUM_BLOCK
from rl_megatron._model.kernels.cpu_rows import (
    RowKernel,
    dot,
    dot_scratch,
    narrow,
    row_of,
    sigmoid,
    wide,
)
from rl_ppo_fused._runtime.memory import reinterpret

_KERNELS: dict[str, RowKernel] = {}


def run(name: str, rows: int, tensors: tuple[Tensor, ...], *numbers: float) -> None:
    _KERNELS[name](rows, tensors, *numbers)


def _kernel(function: Callable[..., None]) -> Callable[..., None]:
    _KERNELS[function.__name__] = RowKernel(function)
    return function


@_kernel
def normalize(
    first: int, end: int, xs: ndarray, gain: ndarray, outs: ndarray, width: int, eps: float
) -> None:
    sums = dot_scratch(width)
    for row in range(first, end):
        x = row_of(xs, row, width)
        out = row_of(outs, row, width)
        scale = float32(1) / np.sqrt(dot(x, x, sums) / float32(width) + float32(eps))
        for i in range(width):
            # Rounded before the gain too, as `transformers` does in bfloat16.
            out[i] = narrow(wide(narrow(wide(x[i]) * scale, x)) * wide(gain[i]), x)


@_kernel
def normalize_backward(
    first: int, end: int, xs: ndarray, gain: ndarray, grads: ndarray, outs: ndarray,
    terms: ndarray, width: int, eps: float,
) -> None:  # fmt: skip
    sums = dot_scratch(width)
    for row in range(first, end):
        x = row_of(xs, row, width)
        grad = row_of(grads, row, width)
        out = row_of(outs, row, width)
        term = row_of(terms, row, width)
        scale = float32(1) / np.sqrt(dot(x, x, sums) / float32(width) + float32(eps))
        for i in range(width):
            term[i] = wide(grad[i]) * (wide(x[i]) * scale)
        along = dot(term, gain, sums) / float32(width) * scale
        for i in range(width):
            out[i] = narrow((wide(grad[i]) * wide(gain[i]) - wide(x[i]) * along) * scale, x)


@_kernel
def gate(
    first: int, end: int, xs: ndarray, outs: ndarray, width: int, slope: float, bend: float
) -> None:
    for row in range(first, end):
        gates = row_of(xs, 2 * row, width)
        ups = row_of(xs, 2 * row + 1, width)
        out = row_of(outs, row, width)
        for i in range(width):
            x = wide(gates[i])
            opening = sigmoid(x * (float32(slope) + float32(bend) * x * x))
            out[i] = narrow(x * opening * wide(ups[i]), out)


@_kernel
def gate_backward(
    first: int, end: int, xs: ndarray, grads: ndarray, grad_xs: ndarray, outs: ndarray, width: int,
    slope: float, bend: float,
) -> None:  # fmt: skip
    for row in range(first, end):
        gates, ups = row_of(xs, 2 * row, width), row_of(xs, 2 * row + 1, width)
        grad_gate, grad_up = row_of(grad_xs, 2 * row, width), row_of(grad_xs, 2 * row + 1, width)
        given = row_of(grads, row, width)
        out = row_of(outs, row, width)
        for i in range(width):
            x = wide(gates[i])
            up = wide(ups[i])
            grad = wide(given[i])
            curve = float32(bend) * x * x
            opening = sigmoid(x * (float32(slope) + curve))
            active = x * opening
            steepness = float32(slope) + float32(3) * curve
            rise = (float32(1) - opening) * active * steepness + opening
            grad_gate[i] = narrow(rise * up * grad, out)
            grad_up[i] = narrow(active * grad, out)
            out[i] = narrow(active * up, out)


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
            row = row_of(rows, places[at], width)
            weight = weights[at]
            for i in range(width):
                total[i] += wide(row[i]) * weight
        out = row_of(outs, token, width)
        for i in range(width):
            out[i] = narrow(total[i], out)


@_kernel
def combine_backward(
    first: int, end: int, rows: ndarray, weights: ndarray, places: ndarray, grads: ndarray,
    grad_rows: ndarray, grad_weights: ndarray, width: int, count: int,
) -> None:  # fmt: skip
    sums = dot_scratch(width)
    for at in range(first * count, end * count):
        grad = row_of(grads, at // count, width)
        out = row_of(grad_rows, places[at], width)
        grad_weights[at] = dot(grad, row_of(rows, places[at], width), sums)
        weight = weights[at]
        for i in range(width):
            out[i] = narrow(wide(grad[i]) * weight, out)


@_kernel
def rotate(
    first: int, end: int, xs: ndarray, angles: ndarray, outs: ndarray, half: int, heads: int,
    direction: float,
) -> None:  # fmt: skip
    for token in range(first, end):
        cosines, sines = row_of(angles, 2 * token, half), row_of(angles, 2 * token + 1, half)
        # A row here is half a head, and `row ^ 1` is the other half.
        for row in range(2 * token * heads, 2 * (token + 1) * heads):
            own = row_of(xs, row, half)
            other = row_of(xs, row ^ 1, half)
            out = row_of(outs, row, half)
            sign = float32(direction if row % 2 else -direction)
            for i in range(half):
                out[i] = narrow(wide(own[i]) * cosines[i] + wide(other[i]) * sines[i] * sign, out)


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
        x = row_of(xs, block, SUM_BLOCK)
        total = 0
        for i in range(len(x)):
            scaled = np.float64(x[i]) * scale
            # Adding 2**52 rounds to a whole number in the low bits. Integers add up in any order.
            total += reinterpret(scaled * scaled + 2.0**52) - reinterpret(2.0**52)
        out[block] = total


@_kernel
def hashes(first: int, end: int, xs: ndarray, out: ndarray, size: int) -> None:
    for block in range(first, end):
        x = row_of(xs, block, SUM_BLOCK)
        total = np.int64(0)
        for i in range(len(x)):
            mixed = np.int64(reinterpret(x[i])) * HASH_FACTOR
            total += mixed ^ (mixed >> 29)  # or the sum would be linear, and changes could cancel
        out[block] = total
