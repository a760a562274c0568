"""Adding float32 terms to the compact format's counts, with the bits of `reference`."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from .._runtime import llvm
from .._runtime.llvm import F32, I8, I32, I64, like, operation, read, write
from .formats import COMPACT, LOWEST

# A lane holds one element of a sum or one output of a product, so their number changes no bit.
LANES = 16 if llvm.HAS_AVX512 else 8
# Adding this to a float32 rounds it to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B40_0000


def at(b: Any, address: Any, count: Any, size: Any = 1) -> Any:
    """`address + count * size`."""
    count, size = (I64(x) if isinstance(x, int) else x for x in (count, size))
    return b.add(address, b.mul(count, size))


def vectors_then_tail(b: Any, length: Any) -> Iterator[tuple[Any, Any]]:
    """Emit loops over `length` floats. Yields the index of each, and its type of vector."""
    whole = b.and_(length, I64(-LANES))
    for first, end, lanes in ((I64(0), whole, LANES), (whole, length, 1)):
        with llvm.loop(b, first, end, lanes) as i:
            yield i, ir.VectorType(F32, lanes)


@operation()
def add_run(b: Any, terms: Any, length: Any, windows: Any, highs: Any, lows: Any) -> None:
    """Add `length` consecutive terms to as many consecutive elements."""
    for i, floats in vectors_then_tail(b, length):
        term = read(b, at(b, terms, i, 4), floats)
        _add(b, term, at(b, windows, i), at(b, highs, i, 4), at(b, lows, i, 4))


def _add(b: Any, term: Any, windows: Any, highs: Any, lows: Any) -> None:
    lanes = term.type.count
    ints = ir.VectorType(I32, lanes)
    octets = ir.VectorType(I8, lanes)
    old = b.zext(read(b, windows, octets), ints)
    counts = read(b, highs, ints), read(b, lows, ints)
    scaled = _scaled(b, term, old)
    size = llvm.vector_call(b, "fabs", scaled)
    # An empty window wraps round to a large number, so one comparison tests both ends.
    rank = b.sub(old, like(old, LOWEST))
    fits = b.and_(
        b.fcmp_ordered("<", size, like(term, float(COMPACT.largest_digit))),
        b.icmp_unsigned("<=", rank, like(old, COMPACT.highest - LOWEST)),
    )
    mask = ir.IntType(lanes)
    # Windows soon stop moving, so nearly every vector takes the short way.
    with b.if_else(b.icmp_signed("==", b.bitcast(fits, mask), mask(-1))) as (in_place, otherwise):
        with in_place:
            for address, count, digit in zip(
                (highs, lows), counts, _digits(b, scaled), strict=True
            ):
                write(b, address, b.add(count, digit))
        with otherwise:
            window, high, low = _add_anywhere(b, term, old, *counts)
            write(b, windows, b.trunc(window, octets))
            write(b, highs, high)
            write(b, lows, low)


def _add_anywhere(b: Any, term: Any, old: Any, high: Any, low: Any) -> tuple[Any, Any, Any]:
    """The window and counts after a term that may move the window, or be infinite."""

    def larger(x: Any, y: Any) -> Any:
        return b.select(b.icmp_signed(">", x, y), x, y)

    every = functools.partial(like, old)
    field = b.and_(b.lshr(b.bitcast(term, old.type), every(23)), every(0xFF))
    above = b.sub(field, every(COMPACT.field_offset - (1023 - 127)))
    # A division by the bin's bits, for numbers this small.
    needed = b.lshr(b.mul(above, every(-(-(1 << 16) // COMPACT.bin_bits))), every(16))
    needed = b.select(b.icmp_signed("==", field, every(0xFF)), every(COMPACT.non_finite), needed)
    window = larger(larger(needed, every(LOWEST)), old)
    stays, steps = (b.icmp_signed("==", b.sub(window, old), every(step)) for step in (0, 1))
    moved = b.select(stays, high, every(0)), b.select(stays, low, b.select(steps, high, every(0)))

    is_finite = b.icmp_signed("!=", window, every(COMPACT.non_finite))
    # An unordered comparison is true for NaN, which so counts as both infinities.
    marks = [b.fcmp_unordered("==", term, like(term, end)) for end in (math.inf, -math.inf)]
    high, low = (
        b.add(count, b.select(is_finite, digit, b.zext(mark, old.type)))
        for count, digit, mark in zip(
            moved, _digits(b, _scaled(b, term, window)), marks, strict=True
        )
    )
    return window, high, low


def _scaled(b: Any, term: Any, window: Any) -> Any:
    """The term, in units of the window's high count."""
    # The scale is a power of two, built in its exponent field, so the product is exact.
    steps = b.mul(window, like(window, COMPACT.bin_bits << 23))
    scale = b.sub(like(window, (127 - COMPACT.unit_offset) << 23), steps)
    return b.fmul(term, b.bitcast(scale, term.type))


def _digits(b: Any, scaled: Any) -> list[Any]:
    rounder = like(scaled, _ROUNDER)
    high = b.fadd(scaled, rounder)
    rest = b.fsub(scaled, b.fsub(high, rounder))
    low = llvm.fma(b, rest, like(scaled, 2.0**COMPACT.bin_bits), rounder)
    bits = [b.bitcast(x, ir.VectorType(I32, scaled.type.count)) for x in (high, low)]
    return [b.sub(x, like(x, _ROUNDER_BITS)) for x in bits]
