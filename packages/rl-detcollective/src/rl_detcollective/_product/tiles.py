"""The innermost CPU loops. Each lane of each register holds one output's chain."""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .._llvm import (
    F32,
    FLOATS,
    HAS_AVX512,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    at,
    cases,
    fetch,
    fma,
    loop,
    operation,
    read,
    splat,
    transposed,
    write,
)

# A tile of outputs fills three quarters of the registers.
ROWS, VECTORS = 6, 4 if HAS_AVX512 else 2
PANEL, VECTOR_BYTES = VECTORS * LANES, 4 * LANES
THIN_ROWS = (1, 2, 4, 8) if HAS_AVX512 else (1, 2, 4)
SLOT_ROW = 4 * PANEL
SLOT = ROWS * SLOT_ROW
_UNROLL = 4
_PANEL_AHEAD = 1024


@contextlib.contextmanager
def _chains(b: Any, rows: int, vectors: int, row_bytes: int, state: Any) -> Iterator[Any]:
    """Registers for the body to add to: begun, merged and stored as a `Step` says."""
    slot, resumes, merges, target, target_row = state
    places = [(row, vector * VECTOR_BYTES) for row in range(rows) for vector in range(vectors)]
    sums = [cgutils.alloca_once(b, FLOATS) for _ in places]
    for total in sums:
        b.store(ir.Constant(FLOATS, [0.0] * LANES), total)
    with b.if_then(b.icmp_signed("!=", resumes, I64(0))):
        for total, (row, offset) in zip(sums, places, strict=True):
            b.store(read(b, slot, FLOATS, row * row_bytes + offset), total)
    yield [sums[row * vectors : (row + 1) * vectors] for row in range(rows)]
    with loop(b, I64(0), merges) as merged:
        below = at(b, slot, b.add(merged, I64(1)), -SLOT)
        for total, (row, offset) in zip(sums, places, strict=True):
            b.store(b.fadd(read(b, below, FLOATS, row * row_bytes + offset), b.load(total)), total)
    for total, (row, offset) in zip(sums, places, strict=True):
        write(b, at(b, target, row, target_row), b.load(total), offset)


def _row_starts(b: Any, first: Any, stride: Any, present: Any, count: int) -> list[Any]:
    """The last row that is present stands in for those that are not."""
    last = b.sub(present, I64(1))
    rows = [b.select(b.icmp_signed("<", last, I64(row)), last, I64(row)) for row in range(count)]
    return [at(b, first, row, stride) for row in rows]


def _add(b: Any, sums: list[Any], number: Any, vectors: list[Any]) -> None:
    spread = splat(b, number)
    for total, vector in zip(sums, vectors, strict=True):
        b.store(fma(b, spread, vector, b.load(total)), total)


@operation
def tile(b: Any, vectors: Any, left: Any, left_row: Any, rows: Any, panel: Any, *rest: Any) -> None:
    """One step of `ROWS` float32 rows against a packed panel.

    On its way it asks for lines that are needed later: at every fourth k, for the one at
    `ahead + k * ahead_k + k % 16 * ahead_turn` and the one `ahead_pair` after it, and for the one
    at `run + k * run_k`.
    """
    length, ahead, ahead_k, ahead_turn, ahead_pair, run, run_k, *state = rest
    starts = _row_starts(b, left, left_row, rows, ROWS)
    for count in cases(b, vectors, range(1, VECTORS + 1)):
        with _chains(b, ROWS, count, SLOT_ROW, state) as sums:
            whole = b.and_(length, I64(-_UNROLL))
            for first, end, unroll in ((I64(0), whole, _UNROLL), (whole, length, 1)):
                with loop(b, first, end, unroll) as k:
                    packed = at(b, panel, k, count * VECTOR_BYTES)
                    later = at(b, at(b, ahead, k, ahead_k), b.and_(k, I64(15)), ahead_turn)
                    fetch(b, later, 2)
                    fetch(b, b.add(later, ahead_pair), 2)
                    fetch(b, at(b, run, k, run_k), 2)
                    for i in range(unroll):
                        offsets = [(i * count + v) * VECTOR_BYTES for v in range(count)]
                        right = [read(b, packed, FLOATS, offset) for offset in offsets]
                        lines = [offset for offset in offsets if offset % 64 == 0]
                        for start, row in zip(starts, sums, strict=True):
                            _add(b, row, read(b, at(b, start, k, 4), F32, 4 * i), right)
                            if lines:
                                fetch(b, packed, 1, lines.pop(0) + _PANEL_AHEAD)


@operation
def thin_tile(b: Any, height: Any, left: Any, left_row: Any, rows: Any, *rest: Any) -> None:
    """One step of a few float32 rows against `LANES` columns, which are turned in registers.

    Each column is contiguous. The lines from `ahead` on are asked for as fast as these are used.
    """
    right, right_column, size, length, ahead, *state = rest
    for count in cases(b, height, THIN_ROWS):
        starts = _row_starts(b, left, left_row, rows, count)
        with _chains(b, count, 1, VECTOR_BYTES, state) as sums:
            for item in cases(b, size, (2, 4)):
                with loop(b, I64(0), length, VECTOR_BYTES // item) as k:
                    for line in range(LANES * VECTOR_BYTES // 64):
                        fetch(b, at(b, ahead, k, LANES * item), 2, 64 * line)
                    first = at(b, right, k, item)
                    square = [read(b, at(b, first, i, right_column), FLOATS) for i in range(LANES)]
                    turned = transposed(b, square)
                    if item == 2:
                        turned = [half for pair in turned for half in _halves(b, pair)]
                    for i, vector in enumerate(turned):
                        for start, row in zip(starts, sums, strict=True):
                            _add(b, row, read(b, at(b, start, k, 4), F32, 4 * i), [vector])


def _halves(b: Any, pairs: Any) -> list[Any]:
    """Both bfloat16 numbers of each lane, as float32."""
    bits = b.bitcast(pairs, INTS)
    first = b.shl(bits, ir.Constant(INTS, [16] * LANES))
    second = b.and_(bits, ir.Constant(INTS, [-1 << 16] * LANES))
    return [b.bitcast(first, FLOATS), b.bitcast(second, FLOATS)]


def _read_floats(b: Any, address: Any, item: int, lanes: int) -> Any:
    floats, ints = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    if item == 4:
        return read(b, address, floats)
    bits = b.zext(read(b, address, ir.VectorType(I16, lanes)), ints)
    return b.bitcast(b.shl(bits, ir.Constant(ints, [16] * lanes)), floats)


@operation
def copy_number(b: Any, source: Any, size: Any, target: Any) -> None:
    for item in cases(b, size, (2, 4)):
        write(b, target, _read_floats(b, source, item, 1))


@operation
def copy_vector(b: Any, source: Any, size: Any, target: Any) -> None:
    for item in cases(b, size, (2, 4)):
        write(b, target, _read_floats(b, source, item, LANES))


@operation
def copy_turned(b: Any, source: Any, stride: Any, size: Any, target: Any, target_row: Any) -> None:
    """A square of `LANES`, transposed."""
    for item in cases(b, size, (2, 4)):
        square = [_read_floats(b, at(b, source, i, stride), item, LANES) for i in range(LANES)]
        for row, vector in enumerate(transposed(b, square)):
            write(b, at(b, target, row, target_row), vector)


@operation
def add_floats(b: Any, source: Any, length: Any, target: Any) -> None:
    whole = b.and_(length, I64(-LANES))
    for first, end, lanes in ((I64(0), whole, LANES), (whole, length, 1)):
        with loop(b, first, end, lanes) as i:
            x, y = (
                read(b, at(b, start, i, 4), ir.VectorType(F32, lanes)) for start in (source, target)
            )
            write(b, at(b, target, i, 4), b.fadd(x, y))


@operation
def clear_vector(b: Any, target: Any) -> None:
    write(b, target, ir.Constant(FLOATS, [0.0] * LANES))
