"""What these kernels add to the runtime: vectors of 32 float32 behind integer addresses."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .._runtime import exp, llvm, memory, vectors
from .._runtime.exp_fit import EXP_FLOOR
from .._runtime.llvm import BFLOAT16, F32, F64, FLOAT16, FLOAT32, I8, I32, I64, like, operation

# The number of chains in a block's sum, so changing it changes the bits.
LANES = 32
VECTOR = vectors.Vector(types.float32, LANES)

get_float, set_float = memory.accessors(types.float32, F32)
get_double, set_double = memory.accessors(types.float64, F64)
get_int32 = memory.accessors(types.int32, I32)[0]
set_byte = memory.accessors(types.uint8, I8)[1]
zero_bytes = operation()(lambda b, at, count: cgutils.memset(b, llvm.pointer(b, at, I8), count, 0))
prefetch = operation()(lambda b, address: llvm.prefetch(b, address, 1))
splat = operation(VECTOR, types.float32)(lambda b, value: llvm.splat(b, value, LANES))
#: To float64, in which the lanes' sums are added up.
widen = operation(vectors.Vector(types.float64, LANES))(
    lambda b, x: b.fpext(x, ir.VectorType(F64, LANES))
)
count_bits = operation(types.int64)(lambda b, bits: b.ctpop(bits))
lowest_bit = operation(types.int64)(lambda b, bits: b.cttz(bits, cgutils.false_bit))


def _load_and_store(dtype: int) -> tuple[Any, Any]:
    load = operation(VECTOR)(lambda b, address: llvm.read_floats(b, address, dtype, LANES))
    return load, operation()(lambda b, address, x: llvm.write_floats(b, address, x, dtype))


load, store = _load_and_store(FLOAT32)
load_bfloat16, store_bfloat16 = _load_and_store(BFLOAT16)
load_float16, store_float16 = _load_and_store(FLOAT16)


@operation(types.float32)
def read_element(b: Any, address: Any, dtype: Any) -> Any:
    value = cgutils.alloca_once(b, F32)
    # Not `llvm.cases`: in a loop of one turn, LLVM has dropped such a switch and returned 0.
    with b.if_else(b.icmp_signed("==", dtype, I64(FLOAT32))) as (single, half):
        with single:
            b.store(llvm.read(b, address, F32), value)
        with half:
            both = (llvm.read_floats(b, address, code, 1) for code in (BFLOAT16, FLOAT16))
            chosen = b.select(b.icmp_signed("==", dtype, I64(BFLOAT16)), *both)
            b.store(b.extract_element(chosen, I32(0)), value)
    return b.load(value)


@vectors.same_type
def shifted(b: Any, x: Any, top: Any, scale: Any) -> Any:
    """`(x - top) * scale`, raised to the floor at which `exp` gives 0. NaN stays NaN."""
    return llvm.larger(b, like(x, EXP_FLOOR), b.fmul(b.fsub(x, top), scale))


@vectors.same_type
def soft_cap(b: Any, x: Any, cap: Any) -> Any:
    """`cap * tanh(x / cap)`, from `m = exp(-2 |x| / cap) - 1`, which is precise near 0 too."""
    exponent = b.fmul(llvm.vector_call(b, "fabs", x), b.fdiv(like(x, -2.0), cap))
    m = exp.emit_expm1(b, llvm.larger(b, like(x, -40.0), exponent))
    return llvm.vector_call(b, "copysign", b.fmul(cap, b.fdiv(m, b.fadd(m, like(x, 2.0)))), x)


def _lanes_where(relation: str) -> Any:
    """A function of two vectors that gives an integer, with a bit for each lane that holds."""

    def compare(b: Any, x: Any, y: Any) -> Any:
        return b.zext(b.bitcast(b.fcmp_ordered(relation, x, y), ir.IntType(LANES)), I64)

    return operation(types.int64)(compare)


lanes_at_least, lanes_below = _lanes_where(">="), _lanes_where("<")


@vectors.same_type
def where_at_least(b: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    return b.select(b.fcmp_ordered(">=", x, y), then, otherwise)


@vectors.same_type
def where_kept(b: Any, x: Any, mask_address: Any) -> Any:
    """`x` where the mask's byte is set, and -inf elsewhere."""
    mask = llvm.read(b, mask_address, ir.VectorType(I8, LANES))
    return b.select(b.icmp_unsigned("!=", mask, like(mask, 0)), x, like(x, -math.inf))


@operation(types.boolean)
def any_kept(b: Any, mask_address: Any) -> Any:
    bits = llvm.read(b, mask_address, ir.IntType(8 * LANES))
    return b.icmp_unsigned("!=", bits, bits.type(0))
