"""The steps of `exp` and `vectors.lane_sum` in Triton, for GPU kernels with the CPU's bits.

A kernel that uses them must be launched with `enable_fp_fusion=False`, and must divide with
`tl.div_rn`, since Triton's `/` on float32 is approximate.
"""

import triton
import triton.language as tl

from . import exp_fit

CUTOFF = tl.constexpr(exp_fit.CUTOFF)
_ONE = tl.constexpr(1)  # the interpreter cannot shift a plain integer by a constant
_LN2 = tl.constexpr(exp_fit.LN2)
_ROUNDER = tl.constexpr(exp_fit.ROUNDER)
_FIT = tl.constexpr(exp_fit.FIT)


@triton.jit
def _polynomial(x: tl.tensor, TERMS: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    SCALE: tl.constexpr = _ONE << (127 - BIAS)
    value = tl.fma(x, _FIT[0] * SCALE, _FIT[1] * SCALE)
    for index in tl.static_range(2, TERMS):
        value = tl.fma(value, x, _FIT[index] * SCALE)
    return value


@triton.jit
def _split(x: tl.tensor, BIAS: tl.constexpr) -> tuple:
    rounded = tl.fma(x, 1 / _LN2, _ROUNDER + BIAS)
    rest = tl.fma(rounded - (_ROUNDER + BIAS), -_LN2, x)
    return (rounded.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True), rest


@triton.jit
def clamp(x: tl.tensor, CUTOFF: tl.constexpr) -> tl.tensor:
    """Raised to where `exp` gives 0. Unlike `tl.maximum`, this keeps NaN."""
    return tl.where(x < -CUTOFF * _LN2, -CUTOFF * _LN2, x)


@triton.jit
def exp(x: tl.tensor, CUTOFF: tl.constexpr) -> tl.tensor:
    """For `x <= 0` from `clamp`."""
    power, rest = _split(x, CUTOFF)
    return _polynomial(rest, 7, CUTOFF) * power


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """For `-87 <= x <= 0`."""
    power, rest = _split(x, 127)
    return tl.fma(power, _polynomial(rest, 6, 127) * rest, power - 1)


@triton.jit
def fold(x: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """The sums of `[ROWS, LANES]`, by adding the upper half of the lanes to the lower, in turn.

    The order of a longer `tl.sum` follows the register layout, which follows the inputs' alignment.
    """
    for level in tl.static_range(1, 21):
        if LANES >> level:
            x = tl.sum(tl.reshape(x, [ROWS, 2, LANES >> level]), 1)
    return tl.reshape(x, [ROWS])
