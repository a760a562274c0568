"""Explicit float32 vectors and raw memory access for numba.

The auto-vectoriser needs `fastmath`, which lets it pick the order of a sum and assume there is no
infinity. With explicit vectors the order is the one written, and compiling takes less time.
Addresses are plain integers and element types are run-time codes, so one compiled function serves
every dtype.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ._sampling import MIX_32

LANES = 32
FLOAT32, BFLOAT16, FLOAT16 = range(3)

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F32, _F64 = ir.FloatType(), ir.DoubleType()
_FLOATS, _HALVES, _BYTES, _SHORTS, _INTS = (
    ir.VectorType(element, LANES) for element in (_F32, ir.HalfType(), _I8, _I16, _I32)
)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"rl_ppo_fused.float32x{LANES}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_vector, _int, _float = Vector(), types.int64, types.float32


def _operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns `emit(builder, *values)` into a function that compiled code can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, packed[0]), signature.args[0], strict=True)
            values = [
                context.cast(builder, value, actual, wanted)
                for (value, actual), wanted in zip(given, parameters, strict=True)
            ]
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        def type_call(_: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        type_call.__name__ = emit.__name__
        return intrinsic(type_call)

    return decorate


def _all(vector_type: Any, value: float) -> Any:
    return ir.Constant(vector_type, [value] * LANES)


def _pointer(b: Any, address: Any, pointee: Any) -> Any:
    return b.inttoptr(address, pointee.as_pointer())


def _read(b: Any, address: Any, pointee: Any) -> Any:
    return b.load(_pointer(b, address, pointee), align=1)


def _write(b: Any, address: Any, value: Any) -> None:
    b.store(value, _pointer(b, address, value.type), align=1)


def _call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def _fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return _call(b, f"llvm.fmuladd.v{LANES}f32", _FLOATS, x, y, z)


def _larger(b: Any, x: Any, y: Any) -> Any:
    """`y` if either is NaN."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _fold(b: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := x.type.count // 2) > 0:
        indices = ir.VectorType(_I32, half)
        lower = b.shuffle_vector(x, x, ir.Constant(indices, list(range(half))))
        upper = b.shuffle_vector(x, x, ir.Constant(indices, list(range(half, 2 * half))))
        x = combine(lower, upper)
    return b.extract_element(x, _I32(0))


@_operation(_vector, _float)
def splat(b: Any, value: Any) -> Any:
    first = b.insert_element(ir.Constant(_FLOATS, ir.Undefined), value, _I32(0))
    return b.shuffle_vector(first, first, _all(_INTS, 0))


@_operation(_vector, _vector, _vector)
def add(b: Any, x: Any, y: Any) -> Any:
    return b.fadd(x, y)


@_operation(_vector, _vector, _vector)
def multiply(b: Any, x: Any, y: Any) -> Any:
    return b.fmul(x, y)


@_operation(_vector, _vector, _vector, _vector)
def fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return _fma(b, x, y, z)


@_operation(_vector, _vector, _vector)
def maximum(b: Any, x: Any, y: Any) -> Any:
    return _larger(b, x, y)


@_operation(_float, _vector)
def lane_max(b: Any, x: Any) -> Any:
    return _fold(b, x, lambda lower, upper: _larger(b, lower, upper))


@_operation(types.float64, _vector)
def lane_sum(b: Any, x: Any) -> Any:
    return _fold(b, b.fpext(x, ir.VectorType(_F64, LANES)), b.fadd)


# exp(d) = 2^n * exp(r). The exponent field is biased by _CUTOFF instead of 127, so at the floor of
# d it is 0 and so is the result: no subnormal, which would be slow here and in a matrix product.
_CUTOFF = 92
_ROUNDER = 1.5 * 2**23 + _CUTOFF
# A minimax fit of exp(r) on |r| <= ln(2) / 2, highest power first; relative error 3.1e-9.
_POLYNOMIAL = (1.38144667e-3, 8.36878043e-3, 4.16683942e-2, 0.166665201, 0.499999934, 1.0, 1.0)


@_operation(_vector, _vector, _vector, _vector)
def shifted(b: Any, x: Any, top: Any, scale: Any) -> Any:
    """`(x - top) * scale`, raised to the floor at which `exp` gives 0. NaN stays NaN."""
    return _larger(b, _all(_FLOATS, -_CUTOFF * math.log(2)), b.fmul(b.fsub(x, top), scale))


@_operation(_vector, _vector)
def exp(b: Any, d: Any) -> Any:
    """For `d <= 0` from `shifted`. `exp(0)` is exactly 1."""
    rounded = _fma(b, d, _all(_FLOATS, 1 / math.log(2)), _all(_FLOATS, _ROUNDER))
    r = _fma(b, b.fsub(rounded, _all(_FLOATS, _ROUNDER)), _all(_FLOATS, -math.log(2)), d)
    value, *lower_powers = (_all(_FLOATS, c * 2.0 ** (127 - _CUTOFF)) for c in _POLYNOMIAL)
    for coefficient in lower_powers:
        value = _fma(b, value, r, coefficient)
    return b.fmul(value, b.bitcast(b.shl(b.bitcast(rounded, _INTS), _all(_INTS, 23)), _FLOATS))


@_operation(_vector, _vector, _vector)
def soft_cap(b: Any, x: Any, cap: Any) -> Any:
    """`cap * tanh(x / cap)`, from `m = exp(-2 |x| / cap) - 1`, which is precise near 0 too."""
    size = _call(b, f"llvm.fabs.v{LANES}f32", _FLOATS, x)
    d = _larger(b, _all(_FLOATS, -40.0), b.fmul(size, b.fdiv(_all(_FLOATS, -2.0), cap)))
    rounder = _all(_FLOATS, 1.5 * 2**23 + 127)
    rounded = _fma(b, d, _all(_FLOATS, 1 / math.log(2)), rounder)
    r = _fma(b, b.fsub(rounded, rounder), _all(_FLOATS, -math.log(2)), d)
    value, *lower_powers = (_all(_FLOATS, c) for c in _POLYNOMIAL[:-1])
    for coefficient in lower_powers:
        value = _fma(b, value, r, coefficient)
    power = b.bitcast(b.shl(b.bitcast(rounded, _INTS), _all(_INTS, 23)), _FLOATS)
    m = _fma(b, power, b.fmul(value, r), b.fsub(power, _all(_FLOATS, 1.0)))
    capped = b.fmul(cap, b.fdiv(m, b.fadd(m, _all(_FLOATS, 2.0))))
    return _call(b, f"llvm.copysign.v{LANES}f32", _FLOATS, capped, x)


def _lane_bits(b: Any, flags: Any) -> Any:
    return b.zext(b.bitcast(flags, ir.IntType(LANES)), _I64)


@_operation(_int, _vector, _vector)
def lanes_at_least(b: Any, x: Any, y: Any) -> Any:
    """A bit for each lane in which `x >= y`."""
    return _lane_bits(b, b.fcmp_ordered(">=", x, y))


@_operation(_int, _vector, _vector)
def lanes_below(b: Any, x: Any, y: Any) -> Any:
    return _lane_bits(b, b.fcmp_ordered("<", x, y))


@_operation(_vector, _vector, _vector, _vector, _vector)
def where_at_least(b: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    return b.select(b.fcmp_ordered(">=", x, y), then, otherwise)


@_operation(_int, _int)
def count_bits(b: Any, bits: Any) -> Any:
    return b.ctpop(bits)


@_operation(_int, _int)
def lowest_bit(b: Any, bits: Any) -> Any:
    return b.cttz(bits, ir.IntType(1)(0))


@_operation(_vector, _int, _int, _int)
def random_integers(b: Any, first_id: Any, key: Any, out: Any) -> Any:
    """Stores the int32 `n` of `_sampling` for the ids from `first_id` on, in `out`.

    Returns the bits of each `float32(n)`, as a number: at most `2^23 * (log2(n) + 127)`.
    """

    def everywhere(value: Any) -> Any:
        first = b.insert_element(ir.Constant(_INTS, ir.Undefined), b.trunc(value, _I32), _I32(0))
        return b.shuffle_vector(first, first, _all(_INTS, 0))

    def mix(x: Any) -> Any:
        for shift, factor in MIX_32:
            x = b.mul(b.xor(x, b.lshr(x, _all(_INTS, shift))), _all(_INTS, factor))
        return b.xor(x, b.lshr(x, _all(_INTS, 16)))

    ids = b.add(everywhere(b.add(first_id, key)), ir.Constant(_INTS, list(range(LANES))))
    n = b.lshr(mix(b.xor(mix(ids), everywhere(b.lshr(key, _I64(32))))), _all(_INTS, 1))
    _write(b, out, n)
    return b.sitofp(b.bitcast(b.sitofp(n, _FLOATS), _INTS), _FLOATS)


@_operation(_vector, _int)
def load(b: Any, address: Any) -> Any:
    return _read(b, address, _FLOATS)


@_operation(_vector, _int)
def load_bfloat16(b: Any, address: Any) -> Any:
    return b.bitcast(b.shl(b.zext(_read(b, address, _SHORTS), _INTS), _all(_INTS, 16)), _FLOATS)


@_operation(_vector, _int)
def load_float16(b: Any, address: Any) -> Any:
    return b.fpext(_read(b, address, _HALVES), _FLOATS)


@_operation(_vector, _vector, _int)
def where_kept(b: Any, x: Any, mask_address: Any) -> Any:
    """`x` where the mask's byte is set, and -inf elsewhere."""
    kept = b.icmp_unsigned("!=", _read(b, mask_address, _BYTES), _all(_BYTES, 0))
    return b.select(kept, x, _all(_FLOATS, -math.inf))


@_operation(types.boolean, _int)
def any_kept(b: Any, mask_address: Any) -> Any:
    bits = _read(b, mask_address, ir.IntType(8 * LANES))
    return b.icmp_unsigned("!=", bits, bits.type(0))


@_operation(types.void, _int, _vector)
def store(b: Any, address: Any, x: Any) -> None:
    _write(b, address, x)


@_operation(types.void, _int, _vector)
def store_bfloat16(b: Any, address: Any, x: Any) -> None:
    """Rounds to nearest, ties to even."""
    bits = b.bitcast(x, _INTS)
    odd = b.and_(b.lshr(bits, _all(_INTS, 16)), _all(_INTS, 1))
    upper = b.lshr(b.add(b.add(bits, odd), _all(_INTS, 0x7FFF)), _all(_INTS, 16))
    upper = b.select(b.fcmp_unordered("uno", x, x), _all(_INTS, 0x7FC0), upper)
    _write(b, address, b.trunc(upper, _SHORTS))


@_operation(types.void, _int, _vector)
def store_float16(b: Any, address: Any, x: Any) -> None:
    _write(b, address, b.fptrunc(x, _HALVES))


@_operation(_float, _int, _int)
def read_element(b: Any, address: Any, dtype: Any) -> Any:
    value = cgutils.alloca_once(b, _F32)
    with b.if_else(b.icmp_signed("==", dtype, _I64(FLOAT32))) as (single, half):
        with single:
            b.store(_read(b, address, _F32), value)
        with half:
            bits = _read(b, address, _I16)
            brain = b.bitcast(b.shl(b.zext(bits, _I32), _I32(16)), _F32)
            ieee = b.fpext(b.bitcast(bits, ir.HalfType()), _F32)
            b.store(b.select(b.icmp_signed("==", dtype, _I64(BFLOAT16)), brain, ieee), value)
    return b.load(value)


@_operation(_float, _int, _int)
def get_float(b: Any, address: Any, index: Any) -> Any:
    return b.load(b.gep(_pointer(b, address, _F32), [index]))


@_operation(types.void, _int, _int, _float)
def set_float(b: Any, address: Any, index: Any, value: Any) -> None:
    b.store(value, b.gep(_pointer(b, address, _F32), [index]))


@_operation(types.void, _int, types.uint8)
def set_byte(b: Any, address: Any, value: Any) -> None:
    _write(b, address, value)


@_operation(_int, _int, _int)
def get_int(b: Any, address: Any, index: Any) -> Any:
    return b.load(b.gep(_pointer(b, address, _I64), [index]))


@_operation(_int, _int, _int)
def get_int32(b: Any, address: Any, index: Any) -> Any:
    return b.sext(b.load(b.gep(_pointer(b, address, _I32), [index])), _I64)


@_operation(types.void, _int, _int, _int)
def set_int(b: Any, address: Any, index: Any, value: Any) -> None:
    b.store(value, b.gep(_pointer(b, address, _I64), [index]))


@_operation(types.float64, _int, _int)
def get_double(b: Any, address: Any, index: Any) -> Any:
    return b.load(b.gep(_pointer(b, address, _F64), [index]))


@_operation(types.void, _int, _int, types.float64)
def set_double(b: Any, address: Any, index: Any, value: Any) -> None:
    b.store(value, b.gep(_pointer(b, address, _F64), [index]))


@_operation(_int, _int)
def take_ticket(b: Any, address: Any) -> Any:
    """Adds 1 to a counter that threads share, and returns what it held."""
    return b.atomic_rmw("add", _pointer(b, address, _I64), _I64(1), "monotonic")


@_operation(types.void, _int, _int, _int)
def copy_bytes(b: Any, destination: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(b, _pointer(b, destination, _I8), _pointer(b, source, _I8), count, 1)


@_operation(types.void, _int, _int)
def zero_bytes(b: Any, destination: Any, count: Any) -> None:
    cgutils.memset(b, _pointer(b, destination, _I8), count, 0)


@_operation(types.void, _int)
def prefetch(b: Any, address: Any) -> None:
    """A hint, so the address need not be valid."""
    _call(
        b, "llvm.prefetch.p0", ir.VoidType(), _pointer(b, address, _I8), _I32(0), _I32(3), _I32(1)
    )


def stack_buffer(size: int) -> Any:
    """A function that gives the address of `size` aligned bytes on its caller's stack."""

    @_operation(_int)
    def reserve(b: Any) -> Any:
        buffer = cgutils.alloca_once(b, _I8, size=size)
        buffer.align = 64
        return b.ptrtoint(buffer, _I64)

    return reserve
