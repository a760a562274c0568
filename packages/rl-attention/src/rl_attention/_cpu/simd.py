"""What attention's kernels add to the runtime: vectors of 16 floats behind typed pointers.

A pointer's type says whether a kernel computes in float32 or float64.
"""

from typing import Any

from llvmlite import ir
from numba import types

from .._order import LANES, WEIGHT_CUTOFF
from .._runtime import llvm
from .._runtime.exp import emit_clamped_exp
from .._runtime.llvm import F64, I32, I64, operation
from .._runtime.vectors import Vector, same_type

_to_vector = operation(lambda pointer: Vector(pointer.dtype, LANES))


def emit_load(b: Any, pointer: Any, index: Any) -> Any:
    return llvm.read(b, pointer, ir.VectorType(pointer.type.pointee, LANES), index)


def _constant(b: Any, lane: Any, value: Any) -> Any:
    """A kernel's float literals are float64."""
    return llvm.splat(b, b.fptrunc(value, lane), LANES)


load = _to_vector(emit_load)
store = operation()(lambda b, pointer, index, x: llvm.write(b, pointer, x, index))
at = same_type(lambda b, pointer, index: b.gep(pointer, [index]))
pointer_like = same_type(lambda b, like, address: b.inttoptr(address, like.type))
int64s = operation(types.CPointer(types.int64))(lambda b, address: llvm.pointer(b, address, I64))
int32s = operation(types.CPointer(types.int32))(lambda b, address: llvm.pointer(b, address, I32))


@_to_vector
def vector(b: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the type that `like` points to."""
    return _constant(b, like.type.pointee, value)


@same_type
def exp(b: Any, x: Any) -> Any:
    """A key's weight, for `x <= 0`. Only float64 takes the C library's."""
    if x.type.element == F64:
        return llvm.vector_call(b, "exp", x)
    return emit_clamped_exp(b, x, WEIGHT_CUTOFF)


@same_type
def keep(b: Any, x: Any, first: Any, count: Any, otherwise: Any) -> Any:
    """`x` in `count` lanes from `first`, which may be negative, and `otherwise` in the rest."""
    first, count = (llvm.splat(b, b.trunc(bound, I32), LANES) for bound in (first, count))
    # Lanes before `first` wrap round to large numbers, so one comparison tests both ends.
    inside = b.icmp_unsigned("<", b.sub(first.type([*range(LANES)]), first), count)
    return b.select(inside, x, _constant(b, x.type.element, otherwise))


@operation()
def publish(b: Any, counter: Any, value: Any) -> None:
    """Set a counter. A thread that sees the new value also sees every store before it."""
    b.store_atomic(value, counter, "release", 8)


@operation(types.CPointer(types.int64))
def counter(b: Any, job: Any, word: Any) -> Any:
    return b.gep(b.bitcast(job, I64.as_pointer()), [word])


@operation()
def count_up(b: Any, counter: Any) -> None:
    """`publish` one more than the counter holds, which other threads raise too."""
    b.atomic_rmw("add", counter, I64(1), "acq_rel")


@operation()
def wait_for(b: Any, counter: Any, value: Any) -> None:
    """Return once another thread has published at least `value`."""
    look, pause, done = (b.append_basic_block(name) for name in ("look", "pause", "done"))
    b.branch(look)
    with b.goto_block(look):
        b.cbranch(b.icmp_signed("<", b.load_atomic(counter, "acquire", 8), value), pause, done)
    with b.goto_block(pause):
        # With more threads than cores, spinning would keep the awaited thread from running.
        llvm.call(b, "sched_yield", I32)
        b.branch(look)
    b.position_at_end(done)
