"""The float64 functions, for CPU kernels to call. `cuda.py` has the same steps in Triton.

They use only operations that IEEE 754 rounds alike on every processor. Both sides of a choice are
computed, so that LLVM can vectorise a loop over them.
"""

import math

import numba
import numpy as np

from .._runtime.memory import reinterpret
from . import series
from .series import HALF_PI, LN2, ROUNDER, ROUNDER_BITS

_inlined = numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True, _nrt=False)
_SMALLEST_NORMAL = 2.2250738585072014e-308


@_inlined
def _horner(x: float, coefficients: tuple[float, ...]) -> float:
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


@_inlined
def _exp_parts(x: float) -> tuple[float, float, float]:
    """`exp(x)` is `(1 + excess) * low * high`. One power of two could leave float64's range."""
    x = -746.0 if x < -746 else (710.0 if x > 710 else x)
    rounded = x * series.LOG2_E + ROUNDER
    n = rounded - ROUNDER
    r = x - n * LN2[0] - n * LN2[1]
    exponent = reinterpret(rounded) - ROUNDER_BITS
    low = reinterpret(((exponent >> 1) + 1023) << 52)
    high = reinterpret((exponent - (exponent >> 1) + 1023) << 52)
    return r + r * r * _horner(r, series.EXP), low, high


@_inlined
def exp(x: float) -> float:
    excess, low, high = _exp_parts(x)
    return (excess + 1) * low * high


@_inlined
def expm1(x: float) -> float:
    excess, low, high = _exp_parts(x)
    near = excess * low * high + (low * high - 1)
    return (excess + 1) * low * high if x > 40 else near


@_inlined
def log(x: float) -> float:
    is_subnormal = x < _SMALLEST_NORMAL
    bits = reinterpret(x * (1 << 54) if is_subnormal else x)
    # x = 2**n * (1 + f), with 1 + f within a factor of sqrt(2) from 1.
    exponent = (bits - series.ROOT_HALF_BITS) >> 52
    f = reinterpret(bits - (exponent << 52)) - 1
    n = np.float64(exponent - 54 if is_subnormal else exponent)
    s = f / (f + 2)
    result = n * LN2[0] + (f - s * (f - s * s * _horner(s * s, series.LOG)) + n * LN2[1])
    special = -math.inf if x == 0 else (math.nan if x < 0 else x)
    return result if 0 < x < math.inf else special


@_inlined
def log1p(x: float) -> float:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + (lost if 0 < rounded < math.inf else 0.0)


@_inlined
def sigmoid(x: float) -> float:
    e = exp(-abs(x))
    return (e if x < 0 else 1.0) / (e + 1)


@_inlined
def log_sigmoid(x: float) -> float:
    return (x if x < 0 else 0.0) - log1p(exp(-abs(x)))


@_inlined
def tanh(x: float) -> float:
    m = expm1(abs(x) * -2)
    size = abs(m / (m + 2))
    return -size if x < 0 else size


@_inlined
def sine(x: float, quarter_turns: int) -> float:
    """The sine of `x` plus that many quarter turns: with 1, the cosine."""
    rounded = x * series.TWO_OVER_PI + ROUNDER
    n = rounded - ROUNDER
    r = x - n * HALF_PI[0] - n * HALF_PI[1] - n * HALF_PI[2]
    square = r * r
    sin = r + r * square * _horner(square, series.SIN)
    cos = square * _horner(square, series.COS) + 1
    quadrant = reinterpret(rounded) + quarter_turns
    result = (cos if quadrant & 1 else sin) * (-1.0 if quadrant & 2 else 1.0)
    return result if abs(x) < series.MAX_ANGLE else math.nan
