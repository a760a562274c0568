"""The kernels on CUDA, with the arguments and bits of those in `cpu`.

A program takes a row or a block.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_megatron._model import kernels
from rl_ppo_fused._runtime.triton_math import CUTOFF, clamp, exp, fold

_BLOCK = 1024
_HASH_FACTOR = tl.constexpr(kernels.HASH_FACTOR)


def run(name: str, rows: int, tensors: tuple[Tensor, ...], *numbers: Any) -> None:
    if rows == 0:
        return
    grid: tuple[int, ...] = (rows,)
    if name in ("normalize", "normalize_backward", "combine_backward"):
        # These sum over a row, so one program takes all of it.
        block = triton.next_power_of_2(numbers[0])
    elif name in ("squares", "hashes"):
        block = kernels.SUM_BLOCK
    elif name == "adam":
        block = _BLOCK
        grid = (triton.cdiv(rows, _BLOCK),)
        numbers = rows, *numbers
    else:
        width = tensors[-1].numel() // rows // (2 if name == "rotate" else 1)
        block = _BLOCK
        grid = rows, triton.cdiv(width, _BLOCK)
    # bfloat16 goes as its bits, which Triton's interpreter also handles correctly.
    given = [x.detach().view(torch.int16) if x.dtype == torch.bfloat16 else x for x in tensors]
    with torch.cuda.device_of(tensors[0]):
        # The compiler might fuse a product into a sum for one of a thread's elements only.
        KERNELS[name][grid](
            *given, *numbers, block, num_warps=8 if block > 2048 else 4, enable_fp_fusion=False
        )


@triton.jit
def _load(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(address, mask, other=0)
    if x.dtype == tl.int16:
        x = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x


@triton.jit
def _rounded(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """To the precision of what `like` points to, and still as float32."""
    if like.dtype.element_ty == tl.int16:
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = (bits << 16).to(tl.float32, bitcast=True)
    return x


@triton.jit
def _store(address: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if address.dtype.element_ty == tl.int16:
        x = (_rounded(x, address).to(tl.int32, bitcast=True) >> 16).to(tl.int16)
    tl.store(address, x, mask)


@triton.jit
def _sum(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.sum(fold(x, 1, BLOCK)) + 0.0


@triton.jit
def _inverse_rms(x: tl.tensor, width: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(_sum(x * x, BLOCK), width * 1.0) + eps))


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    e = exp(clamp(-tl.abs(x), CUTOFF), CUTOFF)
    return tl.div_rn(tl.where(x < 0, e, 1.0), e + 1)


@triton.jit
def normalize(
    xs: tl.tensor, gains: tl.tensor, outs: tl.tensor, width: tl.tensor, eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + columns
    mask = columns < width
    x = _load(xs + at, mask)
    scale = _inverse_rms(x, width, eps, BLOCK)
    _store(outs + at, _rounded(x * scale, xs) * _load(gains + columns, mask), mask)


@triton.jit
def normalize_backward(
    xs: tl.tensor, gains: tl.tensor, grads: tl.tensor, outs: tl.tensor, terms: tl.tensor,
    width: tl.tensor, eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + columns
    mask = columns < width
    x = _load(xs + at, mask)
    gain = _load(gains + columns, mask)
    grad = _load(grads + at, mask)
    scale = _inverse_rms(x, width, eps, BLOCK)
    term = grad * (x * scale)
    along = tl.div_rn(_sum(term * gain, BLOCK), width * 1.0) * scale
    tl.store(terms + at, term, mask)
    _store(outs + at, (grad * gain - x * along) * scale, mask)


@triton.jit
def gate(
    xs: tl.tensor, outs: tl.tensor, width: tl.tensor, slope: tl.tensor, bend: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.program_id(0).to(tl.int64) * width
    mask = columns < width
    x = _load(xs + 2 * row + columns, mask)
    up = _load(xs + 2 * row + width + columns, mask)
    _store(outs + row + columns, x * _sigmoid(x * (slope + bend * x * x)) * up, mask)


@triton.jit
def gate_backward(
    xs: tl.tensor, grads: tl.tensor, grad_xs: tl.tensor, outs: tl.tensor, width: tl.tensor,
    slope: tl.tensor, bend: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.program_id(0).to(tl.int64) * width
    mask = columns < width
    gates = 2 * row + columns
    x = _load(xs + gates, mask)
    up = _load(xs + gates + width, mask)
    grad = _load(grads + row + columns, mask)
    curve = bend * x * x
    sigmoid = _sigmoid(x * (slope + curve))
    active = x * sigmoid
    rise = (1 - sigmoid) * active * (slope + 3 * curve) + sigmoid
    _store(grad_xs + gates, rise * up * grad, mask)
    _store(grad_xs + gates + width, active * grad, mask)
    _store(outs + row + columns, active * up, mask)


@triton.jit
def combine(
    rows: tl.tensor, weights: tl.tensor, places: tl.tensor, outs: tl.tensor, width: tl.tensor,
    count: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < width
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in range(count):
        row = _load(rows + tl.load(places + token * count + slot) * width + columns, mask)
        total += row * tl.load(weights + token * count + slot)
    _store(outs + token * width + columns, total, mask)


@triton.jit
def combine_backward(
    rows: tl.tensor, weights: tl.tensor, places: tl.tensor, grads: tl.tensor, grad_rows: tl.tensor,
    grad_weights: tl.tensor, width: tl.tensor, count: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < width
    grad = _load(grads + token * width + columns, mask)
    for slot in range(count):
        choice = token * count + slot
        at = tl.load(places + choice) * width + columns
        tl.store(grad_weights + choice, _sum(grad * _load(rows + at, mask), BLOCK))
        _store(grad_rows + at, grad * tl.load(weights + choice), mask)


@triton.jit
def rotate(
    xs: tl.tensor, angles: tl.tensor, outs: tl.tensor, half: tl.constexpr, heads: tl.tensor,
    direction: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = (token * heads + pairs // half) * 2 * half + pairs % half
    mask = pairs < heads * half
    cosines = angles + token * 2 * half + pairs % half
    cos, sin = tl.load(cosines, mask), tl.load(cosines + half, mask) * direction
    first, second = _load(xs + at, mask), _load(xs + at + half, mask)
    _store(outs + at, first * cos - second * sin, mask)
    _store(outs + at + half, second * cos + first * sin, mask)


@triton.jit
def adam(
    masters: tl.tensor, grads: tl.tensor, means: tl.tensor, squares: tl.tensor, size: tl.tensor,
    grad_scale: tl.tensor, beta1: tl.tensor, gain1: tl.tensor, beta2: tl.tensor, gain2: tl.tensor,
    rate: tl.tensor, unbias: tl.tensor, eps: tl.tensor, keep: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < size
    grad = tl.load(grads + at, mask, other=0) * grad_scale
    mean = tl.load(means + at, mask, other=0) * beta1 + grad * gain1
    square = tl.load(squares + at, mask, other=1) * beta2 + grad * grad * gain2
    change = tl.div_rn(mean, tl.sqrt_rn(square) * unbias + eps)
    tl.store(masters + at, tl.load(masters + at, mask) * keep - change * rate, mask)
    tl.store(means + at, mean, mask)
    tl.store(squares + at, square, mask)


@triton.jit(do_not_specialize=["exponent"])
def squares(
    xs: tl.tensor, out: tl.tensor, size: tl.tensor, exponent: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scale = ((exponent.to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)
    scaled = tl.load(xs + at, at < size, other=0).to(tl.float64) * scale
    # Adding 2**52 rounds to a whole number in the low bits. Integers add up in any order.
    bits = (scaled * scaled + 2.0**52).to(tl.int64, bitcast=True)
    tl.store(out + tl.program_id(0), tl.sum(bits & ((1 << 52) - 1)))


@triton.jit
def hashes(xs: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(xs + at, at < size, other=0).to(tl.int32, bitcast=True)
    mixed = bits.to(tl.int64) * _HASH_FACTOR
    tl.store(out + tl.program_id(0), tl.sum(mixed ^ (mixed >> 29)))


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        *(normalize, normalize_backward, gate, gate_backward, combine, combine_backward),
        *(rotate, adam, squares, hashes),
    )
}
