"""Functions of Python floats that have the same bits on any machine.

The C library's do not: they follow its version, and whether the processor fuses multiply-adds.
`decimal` works in integers, and `math.sqrt` is correctly rounded everywhere.
"""

import functools
from decimal import Context, Decimal

_CONTEXT = Context(prec=40)


@functools.lru_cache(maxsize=4096)
def power(base: float, exponent: float) -> float:
    """`base ** exponent`, for a base that is not negative."""
    return float(_CONTEXT.power(Decimal(base), Decimal(exponent))) if exponent else 1.0


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal(x)))


def cos(x: float) -> float:
    """For `|x| <= pi`, from its series. `decimal` has no cosine."""
    square = _CONTEXT.multiply(Decimal(x), Decimal(-x))
    total = Decimal(1)
    for n in range(50, 0, -2):
        total = _CONTEXT.fma(total, _CONTEXT.divide(square, n * (n - 1)), 1)
    return float(total)
