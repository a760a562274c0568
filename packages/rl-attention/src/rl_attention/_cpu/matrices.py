"""Products, transposes and conversions of small matrices, written as LLVM loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from .simd import (
    I32,
    I64,
    LANES,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_spread,
    emit_store,
    filled,
    operation,
)

#: How a tensor's elements are stored. `WIDE` is the type that the kernel computes in.
WIDE, BFLOAT16, FLOAT16 = range(3)

_I16 = ir.IntType(16)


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


def _cover(b: Any, count: Any, sizes: Sequence[int], emit: Callable[[Any, int], None]) -> None:
    """Covers `range(count)` with calls of `emit(start, size)`, the largest sizes first."""
    position = cgutils.alloca_once_value(b, I64(0))
    for size in sizes:
        with _steps(b, position, count, size) as start:
            emit(start, size)


def _widths(lane: Any) -> Sequence[int]:
    """How many columns of six rows the registers hold: 24 of AVX-512's 32, or 12 of AVX2's 16."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return (64, 48, 32, 16) if "+avx512f" in features and lane == ir.FloatType() else (16,)


@operation()
def emit_product(
    b: Any, out: Any, out_row: Any, left: Any, left_row: Any, left_step: Any,
    right: Any, right_row: Any, rows: Any, columns: Any, steps: Any, resume: Any,
) -> None:  # fmt: skip
    def block(row: Any, height: int, column: Any, width: int) -> None:
        zero = filled(ir.VectorType(out.type.pointee, LANES), 0.0)
        lines = [b.add(row, I64(index)) for index in range(height)]
        parts = [b.add(column, I64(offset)) for offset in range(0, width, LANES)]
        factors = [b.gep(left, [b.mul(line, left_row)]) for line in lines]
        sums = [[cgutils.alloca_once_value(b, zero) for _ in parts] for _ in lines]
        places = [b.add(b.mul(line, out_row), part) for line in lines for part in parts]
        with b.if_then(resume):
            for total, place in zip(chain(*sums), places, strict=True):
                b.store(emit_load(b, out, place), total)
        with _steps(b, cgutils.alloca_once_value(b, I64(0)), steps, 1) as step:
            shared = [emit_load(b, right, b.add(b.mul(step, right_row), part)) for part in parts]
            for totals, factor in zip(sums, factors, strict=True):
                own = emit_spread(b, b.load(b.gep(factor, [b.mul(step, left_step)])))
                for total, other in zip(totals, shared, strict=True):
                    b.store(emit_fma(b, own, other, b.load(total)), total)
        for total, place in zip(chain(*sums), places, strict=True):
            emit_store(b, out, place, b.load(total))

    def band(column: Any, width: int) -> None:
        _cover(b, rows, (6, 4, 3, 1), lambda row, height: block(row, height, column, width))

    _cover(b, columns, _widths(out.type.pointee), band)


@operation()
def transpose_square(b: Any, out: Any, out_row: Any, source: Any, source_row: Any) -> None:
    """Transposes 16 rows of 16, by swapping one bit of the row and the column at a time."""
    rows = [emit_load(b, source, b.mul(source_row, I64(row))) for row in range(LANES)]
    for bit in (8, 4, 2, 1):
        low = [LANES + (lane ^ bit) if lane & bit else lane for lane in range(LANES)]
        high = [LANES + lane if lane & bit else lane | bit for lane in range(LANES)]
        rows = [
            emit_shuffle(b, rows[row & ~bit], rows[row | bit], high if row & bit else low)
            for row in range(LANES)
        ]
    for row, values in enumerate(rows):
        emit_store(b, out, b.mul(out_row, I64(row)), values)


def _by_storage(b: Any, wide: Any, storage: Any, emit: Callable[[int, Any], None]) -> None:
    """Branches to `emit(storage, element type)`. Only float32 has narrower kinds."""
    kinds = {WIDE: wide, BFLOAT16: _I16, FLOAT16: ir.HalfType()}
    for code, element in kinds.items():
        if code == WIDE or wide == ir.FloatType():
            with b.if_then(b.icmp_signed("==", storage, I64(code))):
                emit(code, element)


@operation()
def read_row(b: Any, out: Any, address: Any, storage: Any, count: Any) -> None:
    """Widens `count` elements of a tensor into `out`."""

    def convert(code: int, element: Any) -> None:
        def piece(start: Any, lanes: int) -> None:
            floats, integers = ir.VectorType(out.type.pointee, lanes), ir.VectorType(I32, lanes)
            x = emit_load(b, b.inttoptr(address, element.as_pointer()), start, lanes)
            if code == BFLOAT16:
                x = b.bitcast(b.shl(b.zext(x, integers), filled(integers, 16)), floats)
            emit_store(b, out, start, b.fpext(x, floats))

        _cover(b, count, (4 * LANES, LANES, 1), piece)

    _by_storage(b, out.type.pointee, storage, convert)


@operation()
def write_row(b: Any, source: Any, address: Any, storage: Any, count: Any) -> None:
    """Rounds `count` elements into a tensor, to the nearest and ties to even."""

    def convert(code: int, element: Any) -> None:
        def piece(start: Any, lanes: int) -> None:
            x = emit_load(b, source, start, lanes)
            # A hidden key's term can turn -0 into 0, so every zero becomes 0.
            x = b.fadd(x, filled(x.type, 0.0))
            narrow = ir.VectorType(element, lanes)
            x = b.trunc(_bfloat16(b, x), narrow) if code == BFLOAT16 else b.fptrunc(x, narrow)
            emit_store(b, b.inttoptr(address, element.as_pointer()), start, x)

        _cover(b, count, (LANES, 1), piece)

    _by_storage(b, source.type.pointee, storage, convert)


def _bfloat16(b: Any, x: Any) -> Any:
    integers = ir.VectorType(I32, x.type.count)
    bits, sixteen = b.bitcast(x, integers), filled(integers, 16)
    half = b.add(b.and_(b.lshr(bits, sixteen), filled(integers, 1)), filled(integers, 0x7FFF))
    is_nan = b.fcmp_unordered("!=", x, x)
    return b.select(is_nan, filled(integers, 0x7FC0), b.lshr(b.add(bits, half), sixteen))
