# Generated from kernel_runtime/exp.py by `make runtime`. Do not edit.
"""The kernels' exponentials. The C library's does not vectorise, and its bits vary by version.

Each splits its argument into a whole power of two, which goes into a float's exponent field, and a
small rest for a polynomial. Adding 1.5 * 2**23 does the rounding, and leaves the whole number in
the float's lowest bits. The three differ in their last bits, so none can stand in for another.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numba
from llvmlite import ir
from numpy import float32, int32

from .llvm import F64, I32, fma, larger, like, multiply_add, vector_call
from .memory import reinterpret
from .vectors import same_type

_ROUNDER = 1.5 * 2**23
# The vector forms bias the exponent field by these in place of 127. At the lowest argument the
# field is then 0, and so is the result. A subnormal would be slow here and in a matrix product.
_EXP2_BIAS, _EXP_BIAS = 64, 92
EXP_FLOOR = -_EXP_BIAS * math.log(2)
# Highest power first. 2^r on |r| <= 1/2, to a relative error of 2e-9:
_EXP2_FIT = (1.5353348e-4, 1.3398876e-3, 9.6184374e-3, 5.5503325e-2, 0.24022648, 0.6931472, 1.0)
# exp(r) on |r| <= ln(2) / 2, to a relative error of 3.1e-9:
_EXP_FIT = (1.38144667e-3, 8.36878043e-3, 4.16683942e-2, 0.166665201, 0.499999934, 1.0, 1.0)


def _polynomial(b: Any, step: Callable[..., Any], x: Any, fit: Iterable[float], bias: int) -> Any:
    """Horner's rule, scaled to make up for an exponent field that is biased by `bias`."""
    value, *lower = (like(x, coefficient * 2.0 ** (127 - bias)) for coefficient in fit)
    for coefficient in lower:
        value = step(b, value, x, coefficient)
    return value


def _power_of_two(b: Any, rounded: Any) -> Any:
    bits = b.bitcast(rounded, ir.VectorType(I32, rounded.type.count))
    return b.bitcast(b.shl(bits, like(bits, 23)), rounded.type)


def _split(b: Any, x: Any, bias: int) -> tuple[Any, Any]:
    """`2^n` with its field biased by `bias`, and `r`, where `exp(x) = 2^n * exp(r)`."""
    rounder = like(x, _ROUNDER + bias)
    rounded = multiply_add(b, x, like(x, 1 / math.log(2)), rounder)
    rest = multiply_add(b, b.fsub(rounded, rounder), like(x, -math.log(2)), x)
    return _power_of_two(b, rounded), rest


@same_type
def exp2(b: Any, x: Any) -> Any:
    """Attention's: 2^x for a vector with `x <= 0`. NaN stays NaN."""
    if x.type.element == F64:
        return vector_call(b, "exp2", x)
    x = larger(b, like(x, -_EXP2_BIAS), x)
    rounder = like(x, _ROUNDER + _EXP2_BIAS)
    rounded = b.fadd(x, rounder)
    rest = b.fsub(x, b.fsub(rounded, rounder))
    return b.fmul(_polynomial(b, fma, rest, _EXP2_FIT, _EXP2_BIAS), _power_of_two(b, rounded))


@same_type
def exp(b: Any, x: Any) -> Any:
    """The softmax's, for a float32 vector with `EXP_FLOOR <= x <= 0`. `exp(0)` is exactly 1."""
    power, rest = _split(b, x, _EXP_BIAS)
    return b.fmul(_polynomial(b, multiply_add, rest, _EXP_FIT, _EXP_BIAS), power)


def emit_expm1(b: Any, x: Any) -> Any:
    """`exp(x) - 1` from the same fit, precise near 0 too. For `-87 <= x <= 0`."""
    power, rest = _split(b, x, 127)
    excess = b.fmul(_polynomial(b, multiply_add, rest, _EXP_FIT[:-1], 127), rest)
    return multiply_add(b, power, excess, b.fsub(power, like(x, 1.0)))


@numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)
def scalar_exp(x: float32) -> float32:
    """The activations', for `|x| <= 87`, in a form that LLVM can vectorise a loop over."""
    rounded = x * float32(1.4426950408889634) + float32(_ROUNDER)
    n = rounded - float32(_ROUNDER)
    # ln(2) in two parts, of which the first has so few bits that its product with n is exact.
    rest = x - n * float32(0.693359375) + n * float32(2.1219444005469057e-4)
    series = (rest * float32(1 / 5040) + float32(1 / 720)) * rest + float32(1 / 120)
    series = ((series * rest + float32(1 / 24)) * rest + float32(1 / 6)) * rest + float32(1 / 2)
    series = (series * rest + float32(1)) * rest + float32(1)
    return series * reinterpret(int32((reinterpret(rounded) + 127) << 23))
