"""Adding float32 terms to the compact format's counts, in vector code with the bits of `_bins`."""

from typing import Any

from llvmlite import ir

from ._bins import COMPACT, LOWEST
from ._llvm import F32, I8, I32, I64, LANES, at, fma, loop, operation, read, write

# Adding this to a float32 rounds it to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B40_0000


@operation
def add_run(b: Any, terms: Any, length: Any, windows: Any, highs: Any, lows: Any) -> None:
    """Adds `length` consecutive terms to as many consecutive elements."""
    whole = b.and_(length, I64(-LANES))
    for first, end, lanes in ((I64(0), whole, LANES), (whole, length, 1)):
        with loop(b, first, end, lanes) as i:
            term = read(b, at(b, terms, i, 4), ir.VectorType(F32, lanes))
            _add(b, term, at(b, windows, i), at(b, highs, i, 4), at(b, lows, i, 4))


def _add(b: Any, term: Any, windows: Any, highs: Any, lows: Any) -> None:
    floats, lanes = term.type, term.type.count
    ints, octets = ir.VectorType(I32, lanes), ir.VectorType(I8, lanes)

    def every(value: float) -> Any:
        return ir.Constant(ints if isinstance(value, int) else floats, [value] * lanes)

    def larger(x: Any, y: Any) -> Any:
        return b.select(b.icmp_signed(">", x, y), x, y)

    bits, offset = COMPACT.bin_bits, COMPACT.field_offset - (1023 - 127)
    field = b.and_(b.lshr(b.bitcast(term, ints), every(23)), every(0xFF))
    # A division by `bits`, for numbers this small.
    needed = b.lshr(b.mul(b.sub(field, every(offset)), every(-(-(1 << 16) // bits))), every(16))
    needed = b.select(b.icmp_signed("==", field, every(0xFF)), every(COMPACT.non_finite), needed)
    old = b.zext(read(b, windows, octets), ints)
    window = larger(larger(needed, every(LOWEST)), old)
    stays, steps = (b.icmp_signed("==", b.sub(window, old), every(step)) for step in (0, 1))
    high, low = read(b, highs, ints), read(b, lows, ints)
    low = b.select(stays, low, b.select(steps, high, every(0)))
    high = b.select(stays, high, every(0))

    scale = b.sub(every((127 - COMPACT.unit_offset) << 23), b.mul(window, every(bits << 23)))
    scale = b.bitcast(scale, floats)
    rounded = fma(b, term, scale, every(_ROUNDER))
    rest = fma(b, term, scale, b.fsub(every(_ROUNDER), rounded))
    rest = fma(b, rest, every(2.0**bits), every(_ROUNDER))
    is_finite = b.icmp_signed("!=", window, every(COMPACT.non_finite))
    infinite = (
        b.fcmp_unordered("==", term, every(float("inf"))),
        b.fcmp_unordered("==", term, every(float("-inf"))),
    )
    parts = zip((highs, lows), (high, low), (rounded, rest), infinite, strict=True)
    for address, count, digit, mark in parts:
        digit = b.sub(b.bitcast(digit, ints), every(_ROUNDER_BITS))
        write(b, address, b.add(count, b.select(is_finite, digit, b.zext(mark, ints))))
    write(b, windows, b.trunc(window, octets))
