"""The two products for a few rows, as in decoding, straight from a KV cache's pages.

So few rows would not repay copying the keys and values, and memory is what limits them. The chains
are those of `tiles.product`. A *run* is 16 depths from a multiple of 16, which lie in one page.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .._runtime import llvm
from .._runtime.jit import helper
from .._runtime.llvm import BFLOAT16, F32, FLOAT32, I32, I64, cases, loop, operation
from .matrices import emit_transposed
from .simd import LANES, at, int32s
from .tiles import TILE

MOST_ROWS = 8
#: The heads' widths must be multiples of this, and their dtype one of these.
WIDTH_STEP = 2 * LANES
DTYPES = FLOAT32, BFLOAT16
_FLOATS = ir.VectorType(F32, LANES)
_LINE = 64  # bytes
# Pages lie anywhere, so the processor cannot guess the next one. It is asked for this far ahead.
_AHEAD = 2 * LANES


def _rows_from(b: Any, first: Any, rows: Any, height: int) -> list[Any]:
    """`height` rows' numbers. The last row stands in for those past it, with the same results."""
    last = b.sub(rows, I64(1))
    wanted = [b.add(first, I64(index)) for index in range(height)]
    return [b.select(b.icmp_signed("<", row, last), row, last) for row in wanted]


def _add_product(b: Any, total: Any, number: Any, vector: Any) -> None:
    b.store(llvm.fma(b, llvm.splat(b, number, LANES), vector, b.load(total)), total)


@operation()
def _score_run(b: Any, out: Any, q: Any, rows: Any, dim: Any, *cache: Any) -> None:
    address, stride, dtype, ahead = cache
    if out.type.pointee != F32:
        return
    # Three query heads to a key head are common, and would leave a quarter of four rows idle.
    at_most = [b.icmp_signed("<=", rows, I64(most)) for most in (3, 4)]
    height = b.select(at_most[0], I64(3), b.select(at_most[1], I64(4), I64(MOST_ROWS)))
    for count in cases(b, height, (3, 4, MOST_ROWS)):
        lines = _rows_from(b, I64(0), rows, count)
        queries = [b.gep(q, [b.mul(line, dim)]) for line in lines]
        sums = [cgutils.alloca_once_value(b, _FLOATS(None)) for _ in lines]
        for code in cases(b, dtype, DTYPES):
            size = 2 if code == BFLOAT16 else 4
            with loop(b, I64(0), dim, _LINE // size) as channel:
                offset = b.mul(channel, I64(size))
                square = []
                for key in range(LANES):
                    llvm.prefetch(b, b.add(ahead, b.mul(offset, I64(LANES))), 2, key * _LINE)
                    place = b.add(address, b.mul(stride, I64(key)))
                    square.append(llvm.read(b, place, _FLOATS, offset))
                turned = emit_transposed(b, square)
                if code == BFLOAT16:  # each pair was turned as one float, in half the shuffles
                    turned = [half for pair in turned for half in _halves(b, pair)]
                for index, keys in enumerate(turned):
                    for total, query in zip(sums, queries, strict=True):
                        number = llvm.read(b, b.gep(query, [channel]), F32, index)
                        _add_product(b, total, number, keys)
        for total, line in zip(sums, lines, strict=True):
            llvm.write(b, out, b.load(total), b.mul(line, I64(TILE)))


def _halves(b: Any, pairs: Any) -> list[Any]:
    bits = b.bitcast(pairs, ir.VectorType(I32, LANES))
    halves = b.shl(bits, llvm.like(bits, 16)), b.and_(bits, llvm.like(bits, -1 << 16))
    return [b.bitcast(half, _FLOATS) for half in halves]


@operation()
def _weigh_run(b: Any, out: Any, weights: Any, rows: Any, dim: Any, keys: Any, *cache: Any) -> None:
    address, stride, dtype, ahead = cache
    if out.type.pointee != F32:
        return

    def add(lines: list[Any], channel: Any, code: int) -> None:
        size = 2 if code == BFLOAT16 else 4
        offsets = range(0, WIDTH_STEP, LANES)
        starts = [b.gep(out, [b.add(b.mul(line, dim), channel)]) for line in lines]
        sums = [
            [cgutils.alloca_once_value(b, llvm.read(b, start, _FLOATS, at)) for at in offsets]
            for start in starts
        ]
        with loop(b, I64(0), keys) as key:
            first = b.add(b.mul(key, stride), b.mul(channel, I64(size)))
            for line in range(0, WIDTH_STEP * size, _LINE):
                llvm.prefetch(b, b.add(ahead, first), 2, line)
            places = [b.add(b.add(address, first), I64(at * size)) for at in offsets]
            values = [llvm.read_floats(b, place, code, LANES) for place in places]
            for line, totals in zip(lines, sums, strict=True):
                weight = llvm.read(b, weights, F32, b.add(b.mul(line, I64(TILE)), key))
                for total, value in zip(totals, values, strict=True):
                    _add_product(b, total, weight, value)
        for start, totals in zip(starts, sums, strict=True):
            for offset, total in zip(offsets, totals, strict=True):
                llvm.write(b, start, b.load(total), offset)

    in_threes = b.icmp_signed("==", b.srem(rows, I64(3)), I64(0))
    for height in cases(b, b.select(in_threes, I64(3), I64(4)), (3, 4)):
        for code in cases(b, dtype, DTYPES):
            with loop(b, I64(0), rows, height) as top, loop(b, I64(0), dim, WIDTH_STEP) as channel:
                add(_rows_from(b, top, rows, height), channel, code)


@helper
def _address(job: Any, block: Any, x: Any, group: int, depth: int) -> int:
    page = int32s(job.table)[block.path + depth // job.page_size]
    return x.address + group * x.head + (page * job.page_rows + depth % job.page_size) * x.token


@helper
def score(job: Any, block: Any, task: Any, start: int, left: int, right: int, out: Any) -> None:
    """Columns `left` to `right` of the tile at `start`. A run's unseen keys give any score."""
    end = (task.stop + LANES - 1) & -LANES
    for column in range(left, right, LANES):
        later = start + column + _AHEAD
        if later < end:
            ahead = _address(job, block, job.k, task.group, later)
        else:
            later = min(later - end + (task.first & -LANES), end - LANES)
            ahead = _address(job, block, job.v, task.group, later)
        address = _address(job, block, job.k, task.group, start + column)
        _score_run(
            at(out, column), task.q, task.rows, job.q.dim, address, job.k.token, job.k.dtype, ahead
        )


@helper
def weigh(job: Any, block: Any, task: Any, start: int, left: int, right: int, out: Any) -> None:
    """Adds those columns' weighted values to `out`."""
    for column in range(left, right, LANES):
        # Unseen slots may hold NaN, which a weight of 0 would not hide.
        first = max(column, task.first - start)
        keys = min(column + LANES, right) - first
        later = min(start + column + _AHEAD, (task.stop - 1) & -LANES)
        ahead = _address(job, block, job.v, task.group, later)
        address = _address(job, block, job.v, task.group, start + first)
        _weigh_run(
            out, at(task.weights, first), task.rows, job.v.dim, keys,
            address, job.v.token, job.v.dtype, ahead,
        )  # fmt: skip
