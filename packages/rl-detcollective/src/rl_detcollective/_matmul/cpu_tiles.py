"""The innermost CPU loops. Each lane of each register holds one output's chain."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .._bins.cpu_compact import LANES, at, vectors_then_tail
from .._runtime import llvm
from .._runtime.llvm import (
    F32,
    HAS_AVX512,
    HAS_PAIRS,
    I16,
    I32,
    I64,
    cases,
    loop,
    operation,
    read,
    write,
)

FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
# A tile of outputs fills three quarters of the registers.
ROWS = 6
VECTORS = 4 if HAS_AVX512 else 2
PANEL = VECTORS * LANES
VECTOR_BYTES = 4 * LANES
THIN_ROWS = (1, 2, 4, 8) if HAS_AVX512 else (1, 2, 4)
SLOT_ROW = 4 * PANEL
SLOT = ROWS * SLOT_ROW
#: In place of a number's size: two bfloat16 numbers that lie apart, and are read as one word.
PAIR = 0
_PAIRINGS = (0, 1) if HAS_PAIRS else (0,)
_UNROLL = 4
_PANEL_AHEAD = 1024


@contextlib.contextmanager
def _chains(b: Any, rows: int, vectors: int, row_bytes: int, state: Any) -> Iterator[Any]:
    """Registers for the body to add to: begun, merged and stored as a `ChainStep` says."""
    slot, resumes, merges, target, target_row = state
    places = [(row, vector * VECTOR_BYTES) for row in range(rows) for vector in range(vectors)]
    sums = [cgutils.alloca_once(b, FLOATS) for _ in places]
    for total in sums:
        b.store(ir.Constant(FLOATS, [0.0] * LANES), total)
    with b.if_then(b.icmp_signed("!=", resumes, I64(0))):
        for total, (row, offset) in zip(sums, places, strict=True):
            b.store(read(b, slot, FLOATS, row * row_bytes + offset), total)
    yield [sums[row * vectors : (row + 1) * vectors] for row in range(rows)]
    # The slots below hold finished subtrees, which are added nearest first, as in the tree.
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


def _add(b: Any, sums: list[Any], number: Any, vectors: list[Any], is_paired: int) -> None:
    spread = llvm.splat(b, number, LANES)
    add = llvm.add_pairs if is_paired else llvm.fma
    for total, vector in zip(sums, vectors, strict=True):
        b.store(add(b, spread, vector, b.load(total)), total)


@operation()
def tile(b: Any, vectors: Any, left: Any, left_row: Any, rows: Any, panel: Any, *rest: Any) -> None:
    """One step of `ROWS` rows of words, each a float32 or a pair, against a packed panel.

    On its way it asks for lines that are needed later: at every fourth k, for the one at
    `ahead + k * ahead_k + k % 16 * ahead_turn` and the one `ahead_pair` after it, and for the one
    at `run + k * run_k`.
    """
    pairing, length, ahead, ahead_k, ahead_turn, ahead_pair, run, run_k, *state = rest
    starts = _row_starts(b, left, left_row, rows, ROWS)
    whole = b.and_(length, I64(-_UNROLL))

    def add_words(k: Any, unroll: int, sums: list[list[Any]], is_paired: int) -> None:
        count = len(sums[0])
        packed = at(b, panel, k, count * VECTOR_BYTES)
        lefts = [at(b, start, k, 4) for start in starts]
        for i in range(unroll):
            offsets = [(i * count + v) * VECTOR_BYTES for v in range(count)]
            right = [read(b, packed, FLOATS, offset) for offset in offsets]
            lines = [offset for offset in offsets if offset % 64 == 0 and unroll > 1]
            for start, row in zip(lefts, sums, strict=True):
                _add(b, row, read(b, start, F32, 4 * i), right, is_paired)
                # Spread among the multiply-adds, so that the prefetches do not queue up.
                if lines:
                    llvm.prefetch(b, packed, 1, lines.pop(0) + _PANEL_AHEAD)

    for count in cases(b, vectors, range(1, VECTORS + 1)):
        with _chains(b, ROWS, count, SLOT_ROW, state) as sums:
            for is_paired in cases(b, pairing, _PAIRINGS):
                with loop(b, I64(0), whole, _UNROLL) as k:
                    later = at(b, at(b, ahead, k, ahead_k), b.and_(k, I64(15)), ahead_turn)
                    llvm.prefetch(b, later, 2)
                    llvm.prefetch(b, b.add(later, ahead_pair), 2)
                    llvm.prefetch(b, at(b, run, k, run_k), 2)
                    add_words(k, _UNROLL, sums, is_paired)
                with loop(b, whole, length) as k:
                    add_words(k, 1, sums, is_paired)


@operation()
def thin_tile(b: Any, height: Any, left: Any, left_row: Any, *rest: Any) -> None:
    """One step of `height` rows of words against `LANES` columns, which are turned in registers.

    Each column is contiguous. The lines from `ahead` on are asked for as fast as these are used.
    """
    right, right_column, size, words, ahead, *state = rest
    for count in cases(b, height, THIN_ROWS):
        with _chains(b, count, 1, VECTOR_BYTES, state) as sums, loop(b, I64(0), words, LANES) as k:
            later = at(b, ahead, k, VECTOR_BYTES)
            first = at(b, right, k, 4)
            square = [read(b, at(b, first, i, right_column), FLOATS) for i in range(LANES)]
            turned = _transposed(b, square)
            for item in cases(b, size, (2, 4, PAIR) if HAS_PAIRS else (2, 4)):
                vectors = turned
                # Pairs of bfloat16 were transposed as one float, which halves the shuffles.
                if item == 2:
                    vectors = [half for pair in turned for half in _halves(b, pair)]
                step = at(b, left, k, 8 if item == 2 else 4)
                starts = [at(b, step, row, left_row) for row in range(count)]
                apart = len(vectors) * 64 // (LANES * VECTOR_BYTES)
                for i, vector in enumerate(vectors):
                    # Spread among the multiply-adds, so that the prefetches do not queue up.
                    if i % apart == 0:
                        llvm.prefetch(b, later, 3, 64 * i // apart)
                    for start, row in zip(starts, sums, strict=True):
                        _add(b, row, read(b, start, F32, 4 * i), [vector], item == PAIR)


@operation()
def write_deferred(b: Any, function: Any, *words: Any) -> None:
    """Call a `Deferred` operand's `write`."""
    request = cgutils.alloca_once_value(b, cgutils.pack_array(b, words))
    kind = ir.FunctionType(ir.VoidType(), [I64])
    b.call(b.inttoptr(function, kind.as_pointer()), [b.ptrtoint(request, I64)])


def _transposed(b: Any, rows: list[Any]) -> list[Any]:
    """A square of vectors, turned by the shuffles that x86 has as single instructions."""

    def mix(rows: list[Any], distance: int, picks: Callable[[int, int], int]) -> list[Any]:
        mixed = list(rows)
        for low in (row for row in range(LANES) if not row & distance):
            for half in (0, 1):
                indices = [picks(lane, half) for lane in range(LANES)]
                mixed[low + half * distance] = llvm.shuffle(
                    b, rows[low], rows[low + distance], indices
                )
        return mixed

    # First each 4 x 4 square by itself, which leaves its middle rows exchanged; then the squares.
    rows = mix(rows, 1, lambda i, half: i // 4 * 4 + 2 * half + i % 4 // 2 + i % 2 * LANES)
    rows = mix(rows, 2, lambda i, half: i // 4 * 4 + 2 * half + i % 2 + i % 4 // 2 * LANES)
    rows = [rows[row // 4 * 4 + (0, 2, 1, 3)[row % 4]] for row in range(LANES)]
    for distance in (4, 8)[: LANES // 8]:
        rows = mix(rows, distance, lambda i, half: (i // 4 * 2 + half) * 4 + i % 4)
    return rows


def _halves(b: Any, pairs: Any) -> list[Any]:
    """Both bfloat16 numbers of each lane, as float32."""
    bits = b.bitcast(pairs, INTS)
    first = b.shl(bits, llvm.like(bits, 16))
    second = b.and_(bits, llvm.like(bits, -1 << 16))
    return [b.bitcast(first, FLOATS), b.bitcast(second, FLOATS)]


def _read_words(b: Any, addresses: list[Any], size: Any, apart: Any, lanes: int) -> list[Any]:
    """A vector from each address: float32 numbers, widened bfloat16 ones, or `PAIR`s."""
    floats, ints = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    places = [cgutils.alloca_once(b, floats) for _ in addresses]
    for item in cases(b, size, (2, 4, PAIR) if HAS_PAIRS else (2, 4)):
        for address, place in zip(addresses, places, strict=True):
            dtype = llvm.FLOAT32 if item == 4 else llvm.BFLOAT16
            second = b.add(address, apart) if item == PAIR else address
            words = llvm.read_floats(b, second, dtype, lanes)
            if item == PAIR:
                first = b.zext(read(b, address, ir.VectorType(I16, lanes)), ints)
                words = b.bitcast(b.or_(b.bitcast(words, ints), first), floats)
            b.store(words, place)
    return [b.load(place) for place in places]


def _copier(lanes: int) -> Any:
    @operation()
    def copy(b: Any, source: Any, size: Any, apart: Any, target: Any) -> None:
        write(b, target, *_read_words(b, [source], size, apart, lanes))

    return copy


copy_number, copy_vector = _copier(1), _copier(LANES)
clear_vector = operation()(lambda b, target: write(b, target, FLOATS([0.0] * LANES)))
prefetch = operation()(lambda b, address: llvm.prefetch(b, address, 2))


@operation()
def copy_turned(b: Any, source: Any, stride: Any, size: Any, apart: Any, *to: Any) -> None:
    """A square of `LANES`, transposed."""
    target, target_row = to
    square = _read_words(b, [at(b, source, i, stride) for i in range(LANES)], size, apart, LANES)
    for row, vector in enumerate(_transposed(b, square)):
        write(b, at(b, target, row, target_row), vector)


@operation()
def store_floats(b: Any, source: Any, length: Any, target: Any, size: Any) -> None:
    """Copy float32 numbers to an output, which rounds them if its `size` is 2."""
    for item in cases(b, size, (2, 4)):
        for i, floats in vectors_then_tail(b, length):
            x = read(b, at(b, source, i, 4), floats)
            dtype = llvm.FLOAT32 if item == 4 else llvm.BFLOAT16
            llvm.write_floats(b, at(b, target, i, item), x, dtype)


@operation()
def add_floats(b: Any, source: Any, length: Any, target: Any) -> None:
    for i, floats in vectors_then_tail(b, length):
        x, y = (read(b, at(b, start, i, 4), floats) for start in (source, target))
        write(b, at(b, target, i, 4), b.fadd(x, y))
