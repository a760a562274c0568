"""Products, transposes and conversions of small matrices.

A *pair* is two steps' bfloat16 numbers in the place of one float32. AVX-512's bfloat16 instruction
adds the upper half's product and then the lower's, and rounds after each. So the earlier step lies
in the upper half, and a chain of pairs has the bits of the float32 one unless it meets a subnormal.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .._runtime import llvm
from .._runtime.jit import helper
from .._runtime.llvm import BFLOAT16, F32, FLOAT16, FLOAT32, FLOAT64, I64, operation
from .simd import LANES, emit_load, load, vector


@contextmanager
def _steps(b: Any, position: Any, stop: Any, step: int) -> Iterator[Any]:
    """A loop that moves the variable `position` on for as long as a whole step fits."""
    test, body, done = (b.append_basic_block(name) for name in ("test", "body", "done"))
    b.branch(test)
    b.position_at_end(test)
    start = b.load(position)
    after = b.add(start, I64(step))
    b.cbranch(b.icmp_signed("<=", after, stop), body, done)
    b.position_at_end(body)
    yield start
    b.store(after, position)
    # Unrolled, the loops take several times as long to compile and are no faster.
    hint = b.module.add_metadata([ir.MetaDataString(b.module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(b.module, [hint], name=str(len(b.module.metadata)))
    loop.operands = (loop, hint)
    b.branch(test).set_metadata("llvm.loop", loop)
    b.position_at_end(done)


def _cover(b: Any, count: Any, sizes: Sequence[int]) -> Iterator[tuple[Any, int]]:
    """Emit loops that cover `range(count)`, the largest size first. Yields each start and size."""
    position = cgutils.alloca_once_value(b, I64(0))
    for size in sizes:
        with _steps(b, position, count, size) as start:
            yield start, size


def _widths(lane: Any) -> Sequence[int]:
    """How many columns of six rows the registers hold: 24 of AVX-512's 32, or 12 of AVX2's 16."""
    return (64, 48, 32, 16) if llvm.HAS_AVX512 and lane == F32 else (16,)


def _product(
    add: Any, b: Any, out: Any, out_row: Any, left: Any, left_row: Any, left_step: Any,
    right: Any, right_row: Any, rows: Any, columns: Any, steps: Any, resume: Any,
) -> None:  # fmt: skip
    def block(row: Any, height: int, column: Any, width: int) -> None:
        zero = ir.VectorType(out.type.pointee, LANES)([0.0] * LANES)
        lines = [b.add(row, I64(index)) for index in range(height)]
        parts = [I64(offset) for offset in range(0, width, LANES)]
        factors = [b.gep(left, [b.mul(line, left_row)]) for line in lines]
        # LLVM keeps these in registers throughout the loop over the steps.
        sums = [[cgutils.alloca_once_value(b, zero) for _ in parts] for _ in lines]
        # One address for each row and constants from there, or they would not fit the registers.
        starts = [b.gep(out, [b.add(b.mul(line, out_row), column)]) for line in lines]
        places = [(start, part) for start in starts for part in parts]
        with b.if_then(resume):
            for total, place in zip(chain(*sums), places, strict=True):
                b.store(emit_load(b, *place), total)
        with _steps(b, cgutils.alloca_once_value(b, I64(0)), steps, 1) as step:
            start = b.gep(right, [b.add(b.mul(step, right_row), column)])
            shared = [emit_load(b, start, part) for part in parts]
            for totals, factor in zip(sums, factors, strict=True):
                own = llvm.splat(b, b.load(b.gep(factor, [b.mul(step, left_step)])), LANES)
                for total, other in zip(totals, shared, strict=True):
                    b.store(add(b, own, other, b.load(total)), total)
        for total, (start, part) in zip(chain(*sums), places, strict=True):
            llvm.write(b, start, b.load(total), part)

    for column, width in _cover(b, columns, _widths(out.type.pointee)):
        for row, height in _cover(b, rows, (6, 4, 3, 1)):
            block(row, height, column, width)


@operation()
def emit_product(b: Any, *arguments: Any) -> None:
    _product(llvm.fma, b, *arguments)


@operation()
def emit_paired_product(b: Any, *arguments: Any) -> None:
    _product(llvm.add_pairs, b, *arguments)


@operation()
def store_pairs(b: Any, out: Any, index: Any, first: Any, second: Any) -> None:
    """Round two vectors to bfloat16, and store each lane's two numbers as a pair."""
    halves = llvm.to_bfloat16(b, second), llvm.to_bfloat16(b, first)
    picks = (lane + half for lane in range(LANES) for half in (0, LANES))
    llvm.write(b, out, llvm.shuffle(b, *halves, picks), index)


@operation()
def store_halves(b: Any, out: Any, index: Any, x: Any) -> None:
    """Round a vector to bfloat16, and store neighbouring lanes as a pair."""
    halves = llvm.to_bfloat16(b, x)
    llvm.write(b, out, llvm.shuffle(b, halves, halves, (lane ^ 1 for lane in range(LANES))), index)


def emit_transposed(b: Any, rows: list[Any]) -> list[Any]:
    """Transposes 16 rows of 16, by swapping one bit of the row and the column at a time."""
    for bit in (8, 4, 2, 1):
        low = [LANES + (lane ^ bit) if lane & bit else lane for lane in range(LANES)]
        high = [LANES + lane if lane & bit else lane | bit for lane in range(LANES)]
        rows = [
            llvm.shuffle(b, rows[row & ~bit], rows[row | bit], high if row & bit else low)
            for row in range(LANES)
        ]
    return rows


@operation()
def transpose_square(b: Any, out: Any, out_row: Any, source: Any, source_row: Any) -> None:
    rows = [emit_load(b, source, b.mul(source_row, I64(row))) for row in range(LANES)]
    for row, values in enumerate(emit_transposed(b, rows)):
        llvm.write(b, out, values, b.mul(out_row, I64(row)))


def _row_pieces(
    b: Any, wide: Any, address: Any, dtype: Any, count: Any, sizes: Sequence[int]
) -> Iterator[tuple[Any, Any, int, int]]:
    """Emit loops over a tensor's row. Yields each piece's address, start, dtype code and lanes."""
    for code in llvm.cases(b, dtype, (FLOAT32, BFLOAT16, FLOAT16) if wide == F32 else (FLOAT64,)):
        row = llvm.pointer(b, address, llvm.ELEMENTS[code])
        for start, lanes in _cover(b, count, sizes):
            yield b.gep(row, [start]), start, code, lanes


@operation()
def read_row(b: Any, out: Any, address: Any, dtype: Any, count: Any) -> None:
    """Widen `count` elements of a tensor into `out`."""
    pieces = _row_pieces(b, out.type.pointee, address, dtype, count, (4 * LANES, LANES, 1))
    for place, start, code, lanes in pieces:
        llvm.write(b, out, llvm.read_floats(b, place, code, lanes), start)


@operation()
def write_row(b: Any, source: Any, address: Any, dtype: Any, count: Any) -> None:
    """Round `count` elements of `source` into a tensor."""
    wide = source.type.pointee
    for place, start, code, lanes in _row_pieces(b, wide, address, dtype, count, (LANES, 1)):
        x = llvm.read(b, source, ir.VectorType(wide, lanes), start)
        # A hidden key's term can turn -0 into 0, so every zero becomes 0.
        llvm.write_floats(b, place, b.fadd(x, llvm.like(x, 0.0)), code)


@helper
def paired_product(
    out: Any, out_row: int, left: Any, left_row: int, left_step: int,
    right: Any, right_row: int, rows: int, columns: int, steps: int, resume: bool,
) -> None:  # fmt: skip
    """`tiles.product`, on operands whose steps lie in pairs."""
    pairs = (steps + 1) // 2
    emit_paired_product(
        out, out_row, left, left_row, left_step, right, right_row, rows, columns, pairs, resume
    )


@helper
def pair_rows(matrix: Any, row_length: int, rows: int, columns: int) -> None:
    """Puts rows `2i` and `2i + 1` into row `i`. An odd last row is paired with zeros."""
    for row in range(0, rows, 2):
        first = row * row_length
        for column in range(0, columns, LANES):
            second = vector(matrix, 0.0)
            if row + 1 < rows:
                second = load(matrix, first + row_length + column)
            store_pairs(matrix, (first >> 1) + column, load(matrix, first + column), second)


@helper
def pair_columns(out: Any, matrix: Any, row_length: int, rows: int, columns: int) -> None:
    """Puts columns `2j` and `2j + 1` into column `j` of `out`, whose rows are as far apart."""
    for first in range(0, rows * row_length, row_length):
        for column in range(0, columns, LANES):
            store_halves(out, first + (column >> 1), load(matrix, first + column))
