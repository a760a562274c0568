"""Vectors of 16 floats, pointers and atomics for numba, whose own loops may reorder a sum.

A pointer's type says whether a kernel computes in float32 or float64.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_jitable, register_model

LANES = 16
I32, I64 = ir.IntType(32), ir.IntType(64)

#: For functions that kernels call.
helper = register_jitable(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"rl_attention.{dtype}x{LANES}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def operation(returns: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable from a kernel.

    `returns` is the result's type, or a function that gives it from the first argument's.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result = emit(builder, *cgutils.unpack_tuple(builder, arguments[0]))
            return context.get_dummy_value() if returns is types.void else result

        def typer(_: Any, *given: Any) -> Any:
            result = returns if isinstance(returns, types.Type) else returns(given[0])
            return result(types.StarArgTuple.from_types([*map(types.unliteral, given)])), lower

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate


def _alike(first: Any) -> Any:
    return first


def _vector_of(first: Any) -> Vector:
    return Vector(first.dtype)


def _lane_of(first: Any) -> Any:
    return first.dtype


def emit_call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


def emit_shuffle(b: Any, x: Any, y: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(lanes))(lanes))


def emit_spread(b: Any, x: Any) -> Any:
    """A vector as it is, or a scalar in every lane."""
    if isinstance(x.type, ir.VectorType):
        return x
    one = b.insert_element(ir.VectorType(x.type, 1)(ir.Undefined), x, I32(0))
    return emit_shuffle(b, one, one, [0] * LANES)


def emit_load(b: Any, pointer: Any, index: Any, lanes: int = LANES) -> Any:
    vector = ir.VectorType(pointer.type.pointee, lanes)
    return b.load(b.bitcast(b.gep(pointer, [index]), vector.as_pointer()), align=1)


def emit_store(b: Any, pointer: Any, index: Any, x: Any) -> None:
    b.store(x, b.bitcast(b.gep(pointer, [index]), x.type.as_pointer()), align=1)


def emit_fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    # Not `fmuladd`, which may round twice in one place and once in another.
    bits = 32 if x.type.element == ir.FloatType() else 64
    return emit_call(b, f"llvm.fma.v{x.type.count}f{bits}", x.type, x, y, z)


def filled(vector: Any, value: float) -> Any:
    return vector([value] * vector.count)


def _larger(b: Any, x: Any, y: Any) -> Any:
    """`y` if either is NaN."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _in_pairs(b: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for half in (8, 4, 2, 1):
        x = combine(*(emit_shuffle(b, x, x, [*range(at, at + half)]) for at in (0, half)))
    return b.extract_element(x, I32(0))


def _constant(b: Any, lane: Any, value: Any) -> Any:
    """A kernel's float literals are float64."""
    return emit_spread(b, value if value.type == lane else b.fptrunc(value, lane))


load = operation(_vector_of)(emit_load)
store = operation()(emit_store)
fma = operation(_alike)(emit_fma)
maximum = operation(_alike)(_larger)


@operation(_vector_of)
def vector(b: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the type that `like` points to."""
    return _constant(b, like.type.pointee, value)


@operation(_alike)
def add(b: Any, x: Any, y: Any) -> Any:
    return b.fadd(x, y)


@operation(_alike)
def subtract(b: Any, x: Any, y: Any) -> Any:
    return b.fsub(x, emit_spread(b, y))


@operation(_alike)
def multiply(b: Any, x: Any, y: Any) -> Any:
    return b.fmul(x, emit_spread(b, y))


@operation(_lane_of)
def lane_max(b: Any, x: Any) -> Any:
    return _in_pairs(b, x, lambda low, high: _larger(b, low, high))


@operation(_lane_of)
def lane_sum(b: Any, x: Any) -> Any:
    return _in_pairs(b, x, b.fadd)


@operation(_alike)
def keep(b: Any, x: Any, first: Any, count: Any, otherwise: Any) -> Any:
    """`x` in `count` lanes from `first`, which may be negative, and `otherwise` in the rest."""
    first, count = (emit_spread(b, b.trunc(bound, I32)) for bound in (first, count))
    inside = b.icmp_unsigned("<", b.sub(first.type([*range(LANES)]), first), count)
    return b.select(inside, x, _constant(b, x.type.element, otherwise))


# 2^x is 0 from here down, so that products with it are not subnormal, which is slow.
_FLOOR = 64
# Adding this leaves round(x) + _FLOOR in a float's lowest bits.
_MAGIC = 1.5 * 2**23 + _FLOOR
# 2^r for |r| <= 1/2 from the highest power down, fitted to a relative error of 2e-9.
_POWERS = (1.5353348e-4, 1.3398876e-3, 9.6184374e-3, 5.5503325e-2, 0.24022648, 0.6931472, 1.0)


@operation(_alike)
def exp2(b: Any, x: Any) -> Any:
    """2^x for `x <= 0`. NaN stays NaN."""
    floats, integers = x.type, ir.VectorType(I32, LANES)
    if floats.element == ir.DoubleType():
        return emit_call(b, f"llvm.exp2.v{LANES}f64", floats, x)
    x = _larger(b, filled(floats, -_FLOOR), x)
    whole = b.fadd(x, filled(floats, _MAGIC))
    rest = b.fsub(x, b.fsub(whole, filled(floats, _MAGIC)))
    result, *lower = (filled(floats, power * 2.0 ** (127 - _FLOOR)) for power in _POWERS)
    for power in lower:
        result = emit_fma(b, result, rest, power)
    exponent = b.shl(b.bitcast(whole, integers), filled(integers, 23))
    return b.fmul(result, b.bitcast(exponent, floats))


@operation(_alike)
def at(b: Any, pointer: Any, index: Any) -> Any:
    return b.gep(pointer, [index])


@operation(_alike)
def pointer_like(b: Any, like: Any, address: Any) -> Any:
    return b.inttoptr(address, like.type)


@operation(types.CPointer(types.int64))
def int64s(b: Any, address: Any) -> Any:
    return b.inttoptr(address, I64.as_pointer())


@operation(types.CPointer(types.int32))
def int32s(b: Any, address: Any) -> Any:
    return b.inttoptr(address, I32.as_pointer())


@operation(types.int64)
def count_up(b: Any, counters: Any, index: Any) -> Any:
    """Adds 1 to an int64 that the threads share, and returns its value before."""
    counter = b.gep(b.bitcast(counters, I64.as_pointer()), [index])
    return b.atomic_rmw("add", counter, I64(1), "monotonic")


@operation()
def copy_bytes(b: Any, target: Any, source: Any, count: Any) -> None:
    pointers = (b.inttoptr(address, cgutils.voidptr_t) for address in (target, source))
    cgutils.raw_memcpy(b, *pointers, count, 1)


@operation()
def publish(b: Any, counter: Any, value: Any) -> None:
    b.store_atomic(value, counter, "release", 8)


@operation()
def wait_for(b: Any, counter: Any, value: Any) -> None:
    """Returns once another thread has published at least `value`."""
    look, pause, done = (b.append_basic_block(name) for name in ("look", "pause", "done"))
    b.branch(look)
    with b.goto_block(look):
        b.cbranch(b.icmp_signed("<", b.load_atomic(counter, "acquire", 8), value), pause, done)
    with b.goto_block(pause):
        emit_call(b, "sched_yield", I32)
        b.branch(look)
    b.position_at_end(done)
