# Generated from kernel_runtime/exp.py by `make runtime`. Do not edit.
"""The exponential that `exp_fit` describes, on a CPU: for a float32 or a vector of them."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir

from .exp_fit import CUTOFF, FIT, LN2, ROUNDER
from .llvm import I32, fma, larger, like
from .vectors import same_type


def _polynomial(b: Any, x: Any, fit: Iterable[float], bias: int) -> Any:
    """Horner's rule, scaled to make up for an exponent field that is biased by `bias`."""
    value, *lower = (like(x, coefficient * (1 << 127 - bias)) for coefficient in fit)
    for coefficient in lower:
        value = fma(b, value, x, coefficient)
    return value


def _split(b: Any, x: Any, bias: int) -> tuple[Any, Any]:
    """`2^n` with its field biased by `bias`, and `r`, where `exp(x) = 2^n * exp(r)`."""
    rounder = like(x, ROUNDER + bias)
    rounded = fma(b, x, like(x, 1 / LN2), rounder)
    rest = fma(b, b.fsub(rounded, rounder), like(x, -LN2), x)
    is_vector = isinstance(x.type, ir.VectorType)
    bits = b.bitcast(rounded, ir.VectorType(I32, x.type.count) if is_vector else I32)
    return b.bitcast(b.shl(bits, like(bits, 23)), x.type), rest


def _emit_exp(b: Any, x: Any, cutoff: int = CUTOFF) -> Any:
    power, rest = _split(b, x, cutoff)
    return b.fmul(_polynomial(b, rest, FIT, cutoff), power)


def emit_clamped_exp(b: Any, x: Any, cutoff: int = CUTOFF) -> Any:
    """For any `x <= 0`. NaN stays NaN. The cutoff changes no bit of a result above it."""
    return _emit_exp(b, larger(b, like(x, -cutoff * LN2), x), cutoff)


#: For `EXP_FLOOR <= x <= 0`. `exp(0)` is exactly 1.
exp = same_type(_emit_exp)
clamped_exp = same_type(emit_clamped_exp)


def emit_expm1(b: Any, x: Any) -> Any:
    """`exp(x) - 1` from the same fit, precise near 0 too. For `-87 <= x <= 0`."""
    power, rest = _split(b, x, 127)
    excess = b.fmul(_polynomial(b, rest, FIT[:-1], 127), rest)
    return fma(b, power, excess, b.fsub(power, like(x, 1.0)))
