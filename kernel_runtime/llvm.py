"""Writing vector code by hand, so that the order of operations is the one written.

numba vectorises a sum only under `fastmath`, which lets LLVM pick its order by the processor and
assume that there is no infinity. The functions here run at compile time: each takes an llvmlite
builder, `b`, and emits instructions. `operation` makes such a function callable from a kernel.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

# Of the processor that numba compiles for, which `NUMBA_CPU_FEATURES` can override.
_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
HAS_AVX512 = "+avx512f" in _FEATURES
#: Whether it has VDPBF16PS, which adds the products of a pair of bfloat16 numbers to each lane.
#: Such a pair lies where a float32 would, so a kernel's tiles are otherwise the same. Only on AMD's
#: processors, which alone have SSE4a, is it faster than two fused multiply-adds.
HAS_PAIRS = HAS_AVX512 and "+avx512bf16" in _FEATURES and "+sse4a" in _FEATURES
# Without F16C, LLVM would convert float16 through a library that numba does not link.
_CONVERTS_FLOAT16 = "+f16c" in _FEATURES or _TRIPLE.startswith(("aarch64", "arm64"))
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

# Kernels get a tensor's dtype as a number, so that one compiled function serves them all.
FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = range(4)
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}
#: How each is stored. llvmlite has no bfloat16, so that one is its bits.
ELEMENTS = (F32, I16, F16 if _CONVERTS_FLOAT16 else I16, F64)


def operation(returns: Any = types.void, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(b, *values)` callable from a kernel, as `emit(*values)`.

    `returns` is the result's type, or a function that gives it from the first argument's type.
    Arguments are converted to `parameters`. Without those, only integers are, to int64.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, b: Any, signature: Any, packed: Any) -> Any:
            given = signature.args[0]
            wanted = parameters or [types.int64 if x in types.integer_domain else x for x in given]
            casts = zip(cgutils.unpack_tuple(b, packed[0]), given, wanted, strict=True)
            result = emit(b, *(context.cast(b, *cast) for cast in casts))
            return context.get_dummy_value() if returns is types.void else result

        def type_call(_: Any, *given: Any) -> Any:
            result = returns if isinstance(returns, types.Type) else returns(given[0])
            return result(types.StarArgTuple.from_types([*map(types.unliteral, given)])), generate

        type_call.__name__ = emit.__name__
        return intrinsic(type_call)

    return decorate


def pointer(b: Any, address: Any, kind: Any, offset: Any = 0) -> Any:
    """A pointer to a `kind`. `offset` counts bytes from an integer, or elements from a pointer."""
    if isinstance(address.type, ir.IntType):
        address = b.inttoptr(address, I8.as_pointer())
    offset = I64(offset) if isinstance(offset, int) else offset
    return b.bitcast(b.gep(address, [offset]), kind.as_pointer())


def read(b: Any, address: Any, kind: Any, offset: Any = 0) -> Any:
    # A row of a tensor may start anywhere, and LLVM would assume a whole vector's alignment.
    return b.load(pointer(b, address, kind, offset), align=1)


def write(b: Any, address: Any, value: Any, offset: Any = 0) -> None:
    b.store(value, pointer(b, address, value.type, offset), align=1)


def read_floats(b: Any, address: Any, dtype: int, lanes: int) -> Any:
    """A vector of that dtype from memory. Half precision is widened to float32."""
    x = read(b, address, ir.VectorType(ELEMENTS[dtype], lanes))
    floats = ir.VectorType(F64 if dtype == FLOAT64 else F32, lanes)
    if ELEMENTS[dtype] != I16:
        return b.fpext(x, floats)
    bits = b.zext(x, ir.VectorType(I32, lanes))
    wide = b.shl(bits, like(bits, 16)) if dtype == BFLOAT16 else _from_float16(b, bits)
    return b.bitcast(wide, floats)


def _from_float16(b: Any, bits: Any) -> Any:
    """From a float16's bits to a float32's."""
    floats = ir.VectorType(F32, bits.type.count)
    size = b.shl(b.and_(bits, like(bits, 0x7FFF)), like(bits, 13))
    # The product moves the exponent's bias from 15 to 127, and normalises a subnormal.
    finite = b.bitcast(size, floats)
    finite = b.bitcast(b.fmul(finite, like(finite, float(1 << 112))), bits.type)
    is_finite = b.icmp_unsigned("<", size, like(bits, 0x7C00 << 13))
    size = b.select(is_finite, finite, b.or_(size, like(bits, 0x7F80_0000)))
    return b.or_(size, b.shl(b.and_(bits, like(bits, 0x8000)), like(bits, 16)))


def _to_float16(b: Any, x: Any, bits: Any) -> Any:
    """The bits of the float16 that is nearest to `x`, whose own bits are given."""
    size = b.and_(bits, like(bits, 0x7FFF_FFFF))
    odd = b.and_(b.lshr(size, like(bits, 13)), like(bits, 1))
    half = b.lshr(b.add(b.add(size, odd), like(bits, 0xFFF - (112 << 23))), like(bits, 13))
    # The last place of 0.5 is float16's smallest step, so adding 0.5 rounds a subnormal.
    small = b.bitcast(b.fadd(b.bitcast(size, x.type), like(x, 0.5)), bits.type)
    for relation, bound, result in (
        ("<", 113 << 23, b.sub(small, like(bits, 126 << 23))),
        (">=", 143 << 23, like(bits, 0x7C00)),  # infinity
        (">", 255 << 23, like(bits, 0x7E00)),  # NaN
    ):
        half = b.select(b.icmp_unsigned(relation, size, like(bits, bound)), result, half)
    return b.or_(half, b.and_(b.lshr(bits, like(bits, 16)), like(bits, 0x8000)))


def write_floats(b: Any, address: Any, x: Any, dtype: int) -> None:
    """Store a vector in that dtype, rounded to the nearest with ties to even."""
    stored = ir.VectorType(ELEMENTS[dtype], x.type.count)
    if ELEMENTS[dtype] != I16:
        return write(b, address, b.fptrunc(x, stored))
    bits = b.bitcast(x, ir.VectorType(I32, x.type.count))
    if dtype == FLOAT16:
        return write(b, address, b.trunc(_to_float16(b, x, bits), stored))
    odd = b.and_(b.lshr(bits, like(bits, 16)), like(bits, 1))
    upper = b.lshr(b.add(b.add(bits, odd), like(bits, 0x7FFF)), like(bits, 16))
    # Rounding could carry a NaN over into infinity.
    upper = b.select(b.fcmp_unordered("uno", x, x), like(bits, 0x7FC0), upper)
    write(b, address, b.trunc(upper, stored))


def prefetch(b: Any, address: Any, level: int, offset: int = 0) -> None:
    """Ask for a line to be brought into that level of the cache. Any address is safe."""
    line = pointer(b, address, I8, offset)
    call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def vector_call(b: Any, name: str, x: Any, *others: Any) -> Any:
    """LLVM's intrinsic of that name, such as "fabs", on floats or vectors of them."""
    if isinstance(x.type, ir.VectorType):
        suffix = f"v{x.type.count}{x.type.element.intrinsic_name}"
    else:
        suffix = x.type.intrinsic_name
    return call(b, f"llvm.{name}.{suffix}", x.type, x, *others)


def fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, rounded once on every processor. One without the instruction calls libm."""
    return vector_call(b, "fma", x, y, z)


class _BFloat16(ir.Type):
    """LLVM has the type, and llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


# Before LLVM 16 these instructions had integers in its place.
_HALF = _BFloat16() if binding.llvm_version_info[0] >= 16 else I16


def add_pairs(b: Any, x: Any, y: Any, z: Any) -> Any:
    """`fma` for 16 pairs in `x` and in `y`. It needs `HAS_PAIRS`, and flushes subnormals."""
    pairs = ir.VectorType(I32, 16) if _HALF is I16 else ir.VectorType(_HALF, 32)
    operands = b.bitcast(x, pairs), b.bitcast(y, pairs)
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", z.type, z, *operands)


def to_bfloat16(b: Any, x: Any) -> Any:
    """The bits of 16 floats, rounded. It needs `HAS_PAIRS`, and flushes subnormals."""
    halves = call(b, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_HALF, 16), x)
    return b.bitcast(halves, ir.VectorType(I16, 16))


def larger(b: Any, x: Any, y: Any) -> Any:
    """The maximum, or `y` if either is NaN, which is one instruction on x86."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def like(x: Any, value: float) -> Any:
    """A constant of the same type as `x`. A vector has `value` in every lane."""
    return x.type([value] * x.type.count if isinstance(x.type, ir.VectorType) else value)


def shuffle(b: Any, x: Any, y: Any, picks: Iterable[int]) -> Any:
    """The lanes `picks` of `x` followed by `y`."""
    picks = list(picks)
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(picks))(picks))


def splat(b: Any, x: Any, lanes: int) -> Any:
    """A scalar in every lane, or a vector as it is."""
    if isinstance(x.type, ir.VectorType):
        return x
    first = b.insert_element(ir.VectorType(x.type, lanes)(ir.Undefined), x, I32(0))
    return shuffle(b, first, first, [0] * lanes)


@contextlib.contextmanager
def loop(b: Any, first: Any, end: Any, step: int = 1) -> Iterator[Any]:
    with cgutils.for_range_slice(b, first, end, I64(step)) as (index, _):
        yield index


def cases(b: Any, value: Any, choices: Iterable[int]) -> Iterator[int]:
    """Emit a `for` loop's body once for each choice, to be run where `value` equals it."""
    for choice in choices:
        with b.if_then(b.icmp_signed("==", value, I64(choice))):
            yield choice
