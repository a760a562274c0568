"""Writing vector code for numba by hand, so that the order of operations is the one written.

Addresses are plain integers, which lets one compiled function serve every dtype and stride.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
LANES = 16 if HAS_AVX512 else 8
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


def compiled(compiler: Callable[..., Any], *args: Any, **options: Any) -> Callable[[Any], Any]:
    """`compiler(*args, **options)`, cached on disk unless there is nowhere to write."""

    def decorate(function: Any) -> Any:
        try:
            return compiler(*args, cache=True, **options)(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
            return compiler(*args, **options)(function)

    return decorate


def operation(emit: Callable[..., Any]) -> Any:
    """Turns `emit(builder, *integers)` into a call that returns its integer, or else 0."""

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, packed[0]), signature.args[0], strict=True)
        values = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        result = emit(builder, *values)
        return I64(0) if result is None else result

    def type_call(_: Any, *arguments: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types(arguments)), generate

    type_call.__name__ = emit.__name__
    return intrinsic(type_call)


def at(b: Any, address: Any, count: Any, size: Any = 1) -> Any:
    """`address + count * size`."""
    count, size = (I64(x) if isinstance(x, int) else x for x in (count, size))
    return b.add(address, b.mul(count, size))


def read(b: Any, address: Any, kind: Any, offset: int = 0) -> Any:
    return b.load(_pointer(b, address, kind, offset), align=1)


def write(b: Any, address: Any, value: Any, offset: int = 0) -> None:
    b.store(value, _pointer(b, address, value.type, offset), align=1)


def _pointer(b: Any, address: Any, kind: Any, offset: int) -> Any:
    return b.bitcast(b.gep(b.inttoptr(address, I8.as_pointer()), [I64(offset)]), kind.as_pointer())


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    """Always one rounding, unlike `llvm.fmuladd`."""
    return call(b, f"llvm.fma.v{x.type.count}f32", x.type, x, y, z)


def fetch(b: Any, address: Any, level: int, offset: int = 0) -> None:
    """Asks for a line to be brought into that level of the cache. Any address is safe."""
    pointer = _pointer(b, address, I8, offset)
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))


def shuffle(b: Any, x: Any, y: Any, picks: Sequence[int]) -> Any:
    return b.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, len(picks)), list(picks)))


def splat(b: Any, value: Any) -> Any:
    first = b.insert_element(ir.Constant(FLOATS, ir.Undefined), value, I32(0))
    return shuffle(b, first, first, [0] * LANES)


def transposed(b: Any, rows: list[Any]) -> list[Any]:
    """A square of vectors, turned by the shuffles that x86 has as single instructions."""

    def mix(rows: list[Any], distance: int, picks: Callable[[int, int], int]) -> list[Any]:
        mixed = list(rows)
        for low in (row for row in range(LANES) if not row & distance):
            for half in (0, 1):
                indices = [picks(lane, half) for lane in range(LANES)]
                mixed[low + half * distance] = shuffle(b, rows[low], rows[low + distance], indices)
        return mixed

    # First each 4 x 4 square by itself, which leaves its middle rows exchanged; then the squares.
    rows = mix(rows, 1, lambda i, half: i // 4 * 4 + 2 * half + i % 4 // 2 + i % 2 * LANES)
    rows = mix(rows, 2, lambda i, half: i // 4 * 4 + 2 * half + i % 2 + i % 4 // 2 * LANES)
    rows = [rows[row // 4 * 4 + (0, 2, 1, 3)[row % 4]] for row in range(LANES)]
    for distance in (4, 8)[: LANES // 8]:
        rows = mix(rows, distance, lambda i, half: (i // 4 * 2 + half) * 4 + i % 4)
    return rows


@contextlib.contextmanager
def loop(b: Any, first: Any, end: Any, step: int = 1) -> Iterator[Any]:
    with cgutils.for_range_slice(b, first, end, I64(step)) as (index, _):
        yield index


def cases(b: Any, value: Any, choices: Sequence[int]) -> Iterator[int]:
    """Emits the loop's body once for each choice, to be run where `value` equals it."""
    for choice in choices:
        with b.if_then(b.icmp_signed("==", value, I64(choice))):
            yield choice


@operation
def peek(b: Any, address: Any, index: Any) -> Any:
    return read(b, at(b, address, index, 8), I64)


@operation
def poke(b: Any, address: Any, index: Any, word: Any) -> None:
    write(b, at(b, address, index, 8), word)


@operation
def claim(b: Any, counter: Any) -> Any:
    """The counter's value before this thread added one."""
    return b.atomic_rmw("add", _pointer(b, counter, I64, 0), I64(1), "monotonic")


@operation
def prefetch(b: Any, address: Any) -> None:
    fetch(b, address, 2)
