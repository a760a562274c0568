"""One kernel for torch's plain element-wise operators, on tensors of any strides.

It takes dtypes as numbers, so that it is compiled once. Floats are computed in float64: for one
`+`, `-`, `*` or `/` of float32s, rounding that result gives exactly the float32 one.
"""

import math
import struct
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from rl_megatron._model.recording.cpu_calls import NativeCall
from rl_ppo_fused._runtime import jit, llvm
from rl_ppo_fused._runtime.llvm import F32, F64, I64, operation
from rl_ppo_fused._runtime.memory import claim, get_int, set_int

# What is done with `a` and `b`. These are on floats:
CONVERT, ADD, SUBTRACT, MULTIPLY, DIVIDE, LARGER, SMALLER = range(7)
# And these on integers, or on the bits of any dtype. ZERO_WHERE is 0 where `b`, and else `a`.
COPY, ADD_INTEGERS, SUBTRACT_INTEGERS, AT_LEAST, AT_MOST, DIFFERS, ZERO_WHERE = range(7, 14)
FLOATS = {torch.float32: llvm.FLOAT32, torch.bfloat16: llvm.BFLOAT16, torch.float64: llvm.FLOAT64}
_INT64 = 4  # among floats, it is read as a float32 would hold it, and written cut towards 0

_OUTER_AXES = 3
_LANES = 32
_LEAST_SHARED = 1 << 13  # elements
# A job. Then come `out`, `a` and `b`: an address, a type, and strides in bytes from the inside out.
_CLAIMED, _KIND, _ROWS, _SHARE, _PICKS, _PICKABLE, _FROM_END, _FAULT, _SIZES = range(9)
_OPERANDS = _SIZES + 1 + _OUTER_AXES
_OPERAND_WORDS = 3 + _OUTER_AXES


def elementwise(kind: int, out: Tensor, a: Tensor, b: Tensor | None = None) -> NativeCall | None:
    """The call that computes `out`, or None if that has too many axes. `a` and `b` broadcast."""
    tensors = [out, a, a if b is None else b]
    # From the inside out, each axis is a size and three strides.
    axes: list[list[int]] = []
    for size, *strides in zip(out.shape[::-1], *(_strides(x, out) for x in tensors), strict=True):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size != 1:
            axes.append([size, *strides])
    if len(axes) == 1 and axes[0][0] >= _LEAST_SHARED and axes[0][0] % (16 * _LANES) == 0:
        size, *strides = axes[0]  # threads share out rows, so one long row is cut into 16
        axes = [[size // 16, *strides], [16, *(size // 16 * stride for stride in strides)]]
    return _call(kind, tensors, axes, (0, 0, 0, 0))


def pick_rows(
    out: Tensor, table: Tensor, picks: Tensor, wraps: bool, fault: Tensor
) -> NativeCall | None:
    """`out = table[picks]` for a matrix. A row that the table lacks sets `fault` instead.

    If it `wraps`, a negative number counts from the end.
    """
    tensors = [out, table, table]
    axes = [[out.shape[axis], *(x.stride(axis) * x.itemsize for x in tensors)] for axis in (1, 0)]
    picking = picks.data_ptr(), len(table), len(table) * wraps, fault.data_ptr()
    return _call(COPY, tensors, axes, picking)


def _strides(x: Tensor, out: Tensor) -> list[int]:
    own = [step * x.itemsize * (size != 1) for size, step in zip(x.shape, x.stride(), strict=True)]
    return own[::-1] + [0] * (out.dim() - x.dim())


def _call(
    kind: int, tensors: list[Tensor], axes: list[list[int]], picking: tuple[int, ...]
) -> NativeCall | None:
    if len(axes) > 1 + _OUTER_AXES:
        return None
    sizes, *strides = zip(*axes, *[[1, 0, 0, 0]] * (1 + _OUTER_AXES - len(axes)), strict=True)
    rows = math.prod(sizes[1:])
    wanted = min(rows, torch.get_num_threads()) if rows * sizes[0] >= _LEAST_SHARED else 1
    words = [0, kind, rows, max(1, -(-rows // max(wanted, 1))), *picking, *sizes]
    for x, steps in zip(tensors, strides, strict=True):
        code = x.itemsize if kind >= COPY else FLOATS.get(x.dtype, _INT64)
        words += [x.data_ptr(), code, *steps]
    return NativeCall(_elements, struct.pack(f"{len(words)}q", *words), wanted)


def _read_float(b: Any, address: Any, code: int, lanes: int) -> Any:
    if code == _INT64:
        x = b.sitofp(llvm.read(b, address, ir.VectorType(I64, lanes)), ir.VectorType(F32, lanes))
    else:
        x = llvm.read_floats(b, address, code, lanes)
    return b.fpext(x, ir.VectorType(F64, lanes))


def _write_float(b: Any, address: Any, x: Any, code: int) -> None:
    if code == _INT64:
        return llvm.write(b, address, b.fptosi(x, ir.VectorType(I64, x.type.count)))
    narrow = x if code == llvm.FLOAT64 else b.fptrunc(x, ir.VectorType(F32, x.type.count))
    llvm.write_floats(b, address, narrow, code)


def _read_integer(b: Any, address: Any, size: int, lanes: int) -> Any:
    x = llvm.read(b, address, ir.VectorType(ir.IntType(8 * size), lanes))
    return b.zext(x, ir.VectorType(I64, lanes))


def _write_integer(b: Any, address: Any, x: Any, size: int) -> None:
    llvm.write(b, address, b.trunc(x, ir.VectorType(ir.IntType(8 * size), x.type.count)))


def _unless(relation: str) -> Any:
    """`x`, unless it stands in that relation to `y`. NaN on either side wins, as in torch."""

    def choose(b: Any, x: Any, y: Any) -> Any:
        takes_y = b.or_(b.fcmp_ordered(relation, x, y), b.fcmp_unordered("uno", y, y))
        return b.select(takes_y, y, x)

    return choose


_ON_FLOATS = {
    CONVERT: lambda b, x, y: x,
    ADD: lambda b, x, y: b.fadd(x, y),
    SUBTRACT: lambda b, x, y: b.fsub(x, y),
    MULTIPLY: lambda b, x, y: b.fmul(x, y),
    DIVIDE: lambda b, x, y: b.fdiv(x, y),
    LARGER: _unless("<"),
    SMALLER: _unless(">"),
}
_ON_INTEGERS = {
    COPY: lambda b, x, y: x,
    ADD_INTEGERS: lambda b, x, y: b.add(x, y),
    SUBTRACT_INTEGERS: lambda b, x, y: b.sub(x, y),
    AT_LEAST: lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y),
    AT_MOST: lambda b, x, y: b.select(b.icmp_signed("<", x, y), x, y),
    DIFFERS: lambda b, x, y: b.zext(b.icmp_signed("!=", x, y), x.type),
    ZERO_WHERE: lambda b, x, y: b.select(b.icmp_signed("!=", y, y.type(None)), x.type(None), x),
}
# Each has its operations, a lane's type, a reader and its codes, and a writer and its codes.
_FLOAT_CODES = (*FLOATS.values(), _INT64)
_FAMILIES: Any = (
    (_ON_FLOATS, F64, _read_float, _FLOAT_CODES, _write_float, _FLOAT_CODES),
    (_ON_INTEGERS, I64, _read_integer, (1, 2, 4, 8), _write_integer, (1, 2, 4, 8)),
)


def _piece(lanes: int) -> Any:
    """What computes `lanes` adjacent elements. An operand is an address, a code and a stride."""

    @operation()
    def piece(b: Any, kind: Any, *operands: Any) -> None:
        (target, out_code, _), *inputs = (cgutils.unpack_tuple(b, x) for x in operands)
        family = b.zext(b.icmp_signed(">=", kind, I64(COPY)), I64)
        for index in llvm.cases(b, family, (0, 1)):
            operations, lane, read, read_codes, write, write_codes = _FAMILIES[index]
            x, y, result = (cgutils.alloca_once(b, ir.VectorType(lane, lanes)) for _ in range(3))
            for value, (address, code, stride) in zip((x, y), inputs, strict=True):
                for known in llvm.cases(b, code, read_codes):
                    with b.if_else(b.icmp_signed("==", stride, I64(0))) as (repeats, moves):
                        with repeats:
                            one = read(b, address, known, 1)
                            b.store(llvm.shuffle(b, one, one, [0] * lanes), value)
                        with moves:
                            b.store(read(b, address, known, lanes), value)
            for known in llvm.cases(b, kind, operations):
                b.store(operations[known](b, b.load(x), b.load(y)), result)
            for known in llvm.cases(b, out_code, write_codes):
                write(b, target, b.load(result), known)

    return piece


_one, _many = _piece(1), _piece(_LANES)


@jit.helper
def _row_of(job: int, operand: int, row: int) -> Any:
    """The operand at the start of that row."""
    words = job + 8 * (_OPERANDS + operand * _OPERAND_WORDS)
    address = get_int(words, 0)
    for axis in range(1, 1 + _OUTER_AXES):
        size = get_int(job, _SIZES + axis)
        is_last = row < size or get_int(job, _PICKS) != 0
        address += (row if is_last else row % size) * get_int(words, 2 + axis)
        if is_last:
            break
        row //= size
    return address, get_int(words, 1), get_int(words, 2)


@jit.helper
def _at(operand: Any, column: int) -> Any:
    return operand[0] + column * operand[2], operand[1], operand[2]


@jit.helper
def _is_dense(kind: int, operand: Any) -> bool:
    _, code, stride = operand
    size = code if kind >= COPY else (4, 2, 2, 8, 8)[code]
    return stride == size


@jit.native_kernel
def _elements(job: int) -> None:
    kind = get_int(job, _KIND)
    columns = get_int(job, _SIZES)
    share = get_int(job, _SHARE)
    picks = get_int(job, _PICKS)
    rows = get_int(job, _ROWS)
    while True:
        first = claim(job, _CLAIMED) * share
        if first >= rows:
            return
        for row in range(first, min(first + share, rows)):
            source = row
            if picks:
                source = get_int(picks, row)
                source += get_int(job, _FROM_END) if source < 0 else 0
                if not 0 <= source < get_int(job, _PICKABLE):
                    set_int(get_int(job, _FAULT), 0, 1)
                    continue
            out = _row_of(job, 0, row)
            a = _row_of(job, 1, source)
            b = _row_of(job, 2, source)
            whole = numba.int64(0)
            reads_vectors = (not a[2] or _is_dense(kind, a)) and (not b[2] or _is_dense(kind, b))
            if reads_vectors and _is_dense(kind, out):
                whole = columns & -_LANES
            for column in range(0, whole, _LANES):
                _many(kind, _at(out, column), _at(a, column), _at(b, column))
            for column in range(whole, columns):
                _one(kind, _at(out, column), _at(a, column), _at(b, column))
