"""The portable functions on CUDA: the steps of `formulas.py`, which explains them, in Triton.

Kernels that call them must be launched with `enable_fp_fusion=False`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._log_probs.cuda_blocks import on_device
from . import series

BLOCK = 256
_ROUNDER = tl.constexpr(series.ROUNDER)
_ROUNDER_BITS = tl.constexpr(series.ROUNDER_BITS)
_LOG2_E = tl.constexpr(series.LOG2_E)
_TWO_OVER_PI = tl.constexpr(series.TWO_OVER_PI)
_LN2_0, _LN2_1 = map(tl.constexpr, series.LN2)
_HALF_PI_0, _HALF_PI_1, _HALF_PI_2 = map(tl.constexpr, series.HALF_PI)
_MAX_ANGLE = tl.constexpr(series.MAX_ANGLE)
_ROOT_HALF_BITS = tl.constexpr(series.ROOT_HALF_BITS)
_EXP, _LOG, _SIN, _COS = (
    tl.constexpr((len(terms), *terms)) for terms in (series.EXP, series.LOG, series.SIN, series.COS)
)


def evaluate(name: str, x: Tensor) -> Tensor:
    # Half precision is rounded twice, through float32, as torch does it on a CPU.
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    out = torch.empty_like(wide)
    if size := x.numel():
        with on_device(x.device):
            portable_kernel[(triton.cdiv(size, BLOCK),)](
                xs=wide, out=out, size=size, NAME=name, BLOCK=BLOCK, enable_fp_fusion=False
            )
    return out.to(x.dtype)


@triton.jit
def _horner(x: tl.tensor, SERIES: tl.constexpr) -> tl.tensor:
    """`SERIES` is the number of coefficients, and then those."""
    value = x * SERIES[1] + SERIES[2]
    for index in tl.static_range(3, SERIES[0] + 1):
        value = value * x + SERIES[index]
    return value


@triton.jit
def _exp_parts(x: tl.tensor) -> tuple:
    x = tl.where(x < -746.0, -746.0, tl.where(x > 710.0, 710.0, x))
    rounded = x * _LOG2_E + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_0 - n * _LN2_1
    exponent = rounded.to(tl.int64, bitcast=True) - _ROUNDER_BITS
    low = (((exponent >> 1) + 1023) << 52).to(tl.float64, bitcast=True)
    high = ((exponent - (exponent >> 1) + 1023) << 52).to(tl.float64, bitcast=True)
    return r + r * r * _horner(r, _EXP), low, high


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    excess, low, high = _exp_parts(x)
    return (excess + 1) * low * high


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    excess, low, high = _exp_parts(x)
    return tl.where(x > 40.0, (excess + 1) * low * high, excess * low * high + (low * high - 1))


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    is_subnormal = x.to(tl.int64, bitcast=True) < (1 << 52)
    bits = tl.where(is_subnormal, x * 2.0**54, x).to(tl.int64, bitcast=True)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    f = (bits - (exponent << 52)).to(tl.float64, bitcast=True) - 1
    n = tl.where(is_subnormal, exponent - 54, exponent).to(tl.float64)
    s = f / (f + 2)
    result = n * _LN2_0 + (f - s * (f - s * s * _horner(s * s, _LOG)) + n * _LN2_1)
    special = tl.where(x == 0, float("-inf"), tl.where(x < 0, float("nan"), x))
    return tl.where((x > 0) & (x < float("inf")), result, special)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + tl.where((rounded > 0) & (rounded < float("inf")), lost, 0.0)


@triton.jit
def _sine(x: tl.tensor, QUARTER_TURNS: tl.constexpr) -> tl.tensor:
    rounded = x * _TWO_OVER_PI + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _HALF_PI_0 - n * _HALF_PI_1 - n * _HALF_PI_2
    square = r * r
    sin = r + r * square * _horner(square, _SIN)
    cos = square * _horner(square, _COS) + 1
    quadrant = rounded.to(tl.int64, bitcast=True) + QUARTER_TURNS
    result = tl.where((quadrant & 1) != 0, cos, sin)
    result = tl.where((quadrant & 2) != 0, result * -1.0, result)
    return tl.where(tl.abs(x) < _MAX_ANGLE, result, float("nan"))


@triton.jit(do_not_specialize=["size"])
def portable_kernel(
    xs: tl.tensor, out: tl.tensor, size: tl.tensor, NAME: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(xs + at, at < size, 1.0).to(tl.float64)
    if NAME == "exp":
        y = exp(x)
    elif NAME == "expm1":
        y = expm1(x)
    elif NAME == "log":
        y = log(x)
    elif NAME == "log1p":
        y = log1p(x)
    elif NAME == "sigmoid":
        e = exp(-tl.abs(x))
        y = tl.where(x < 0, e, 1.0) / (e + 1)
    elif NAME == "log_sigmoid":
        y = tl.where(x < 0, x, 0.0) - log1p(exp(-tl.abs(x)))
    elif NAME == "tanh":
        m = expm1(tl.abs(x) * -2.0)
        y = tl.abs(m / (m + 2))
        y = tl.where(x < 0, y * -1.0, y)
    elif NAME == "sqrt":
        y = tl.sqrt(x)  # which is correctly rounded in float64
    elif NAME == "sin":
        y = _sine(x, 0)
    else:
        y = _sine(x, 1)
    tl.store(out + at, y.to(out.dtype.element_ty), at < size)
