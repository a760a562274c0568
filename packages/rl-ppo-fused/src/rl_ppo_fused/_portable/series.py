"""The constants of the float64 functions, for CPUs and GPUs alike. The highest power is first."""

from math import factorial

#: A kernel gets a function as its index here.
FUNCTIONS = (
    "exp", "expm1", "log", "log1p", "sigmoid", "log_sigmoid", "tanh", "sqrt", "sin", "cos",
)  # fmt: skip

#: Adding this rounds to a whole number, and leaves that number in the lowest bits.
ROUNDER = 1.5 * 2**52
ROUNDER_BITS = 0x4338 << 48
LOG2_E = 1.4426950408889634
TWO_OVER_PI = 0.6366197723675814
# In parts, of which all but the last have so few bits that a product with a whole number is exact.
LN2 = (0.6931471806019545, -4.2009150726810846e-11)
HALF_PI = (1.5707963407039642, -1.3909067675399456e-08, 6.123233995736766e-17)
#: Beyond this, those products would be rounded.
MAX_ANGLE = float(1 << 27)
ROOT_HALF_BITS = 0x3FE6_A09E_667F_3BCD

#: `(exp(r) - 1 - r) / r**2`, for `|r| <= ln(2) / 2`.
EXP = tuple(1 / factorial(n) for n in range(13, 1, -1))
#: `(2 * atanh(s) - 2 * s) / s**3` in powers of `s**2`, for `|s| <= 0.172`.
LOG = tuple(2 / n for n in range(23, 1, -2))
#: `(sin(r) - r) / r**3` and `(cos(r) - 1) / r**2` in powers of `r**2`, for `|r| <= pi / 4`.
SIN = tuple((-1) ** (n // 2) / factorial(n) for n in range(17, 1, -2))
COS = tuple((-1) ** (n // 2) / factorial(n) for n in range(16, 0, -2))
