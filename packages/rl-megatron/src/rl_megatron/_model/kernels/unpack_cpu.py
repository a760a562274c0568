"""From a quantised matrix to a plain one, on a CPU. `PackedMatrix` describes the arguments."""

import ctypes
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from rl_detcollective._matmul.deferred import Deferred
from rl_ppo_fused._runtime import jit, llvm, threads
from rl_ppo_fused._runtime.llvm import BFLOAT16, F32, FLOAT32, I8, I16, I32, I64, like, operation
from rl_ppo_fused._runtime.memory import claim, get_int

_FORMS = ("int8", "fp8", "mxfp4")
_INT8, _FP8, _MXFP4 = range(3)
_LANES = 32
_CODES_AHEAD = 4096  # bytes
_TASK_ELEMENTS = 1 << 15
# A job. The first four are only for unpacking a whole matrix.
(
    _CLAIMED, _ROWS, _BOUNDS, _HEIGHT, _OUT, _DTYPE, _WIDTH, _FORM, _CODES, _STRIDE, _SCALES,
    _BLOCKS, _BLOCK, _BLOCK_BITS, _VECTORS_FROM, _VECTORS_TO, _OFFSET,
) = range(17)  # fmt: skip


def unpack(
    form: str, out: Tensor, codes: Tensor, scales: Tensor, bounds: Tensor, block: int, offset: int
) -> None:
    rows = out.shape[:-1].numel()
    whole = rows, bounds.data_ptr(), rows // (len(bounds) - 1)
    codes = codes.contiguous()
    scales = scales.contiguous()
    job = _job(whole, form, out, codes, scales, block, offset)
    threads.run(_unpack, job, 1 + out.numel() // _TASK_ELEMENTS)


def deferred(
    form: str, room: Tensor, codes: Tensor, scales: Tensor, block: int, offset: int
) -> Deferred:
    """The matrix's transpose, for a product to unpack into `room`. All must be contiguous."""
    return Deferred(room.mT, _write_rows, _job((0, 0, 0), form, room, codes, scales, block, offset))


def _job(
    whole: tuple[int, int, int], form: str, out: Tensor, codes: Tensor, scales: Tensor, block: int,
    offset: int,
) -> Any:  # fmt: skip
    if out.dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"quantised weights unpack to float32 or bfloat16, not {out.dtype}")
    # A vector has one scale, so it must lie within a block. Other codes go one by one.
    end = offset + out.shape[-1]
    has_vectors = block >= _LANES and block.bit_count() == 1
    first = min(offset + -offset % _LANES, end) if has_vectors else end
    vectors = first, first + (end - first) // _LANES * _LANES
    words = (
        0, *whole, out.data_ptr(), llvm.DTYPE_CODES[out.dtype], out.shape[-1], _FORMS.index(form),
        codes.data_ptr(), codes.shape[-1], scales.data_ptr(), scales.shape[-1], block,
        block.bit_length() - 1, *vectors, offset,
    )  # fmt: skip
    return (ctypes.c_int64 * len(words))(*words)


def _nibbles(b: Any, codes: Any, at: Any, lanes: int) -> Any:
    """Each in the low bits of 16, whose others mean nothing. Several must start a byte."""
    words = ir.VectorType(I16, lanes)
    pairs = llvm.read(b, codes, ir.VectorType(I8, -(-lanes // 2)), b.lshr(at, I64(1)))
    pairs = b.zext(pairs, ir.VectorType(I32, pairs.type.count))
    if lanes > 1:
        return b.bitcast(b.or_(pairs, b.shl(pairs, like(pairs, 12))), words)
    shift = b.trunc(b.mul(b.and_(at, I64(1)), I64(4)), I32)
    return b.trunc(b.lshr(pairs, llvm.splat(b, shift, 1)), words)


def _scaled_nibbles(b: Any, nibbles: Any, exponent: Any) -> Any:
    """As bfloat16's bits, which need no rounding. No result may be subnormal or infinite."""
    sizes = b.and_(nibbles, like(nibbles, 7))
    half = llvm.splat(b, b.shl(b.sub(b.trunc(exponent, I16), I16(1)), I16(7)), _LANES)
    # Size 1 is half of the scale. From 2 on, a size is an exponent and a bit of a fraction.
    bits = b.add(half, b.shl(sizes, like(sizes, 6)))
    bits = b.select(b.icmp_unsigned("==", sizes, like(sizes, 1)), half, bits)
    bits = b.select(b.icmp_unsigned("==", sizes, like(sizes, 0)), sizes, bits)
    return b.or_(bits, b.and_(b.shl(nibbles, like(sizes, 12)), like(sizes, -0x8000)))


def _values(b: Any, codes: Any, at: Any, form: int, lanes: int) -> Any:
    """What the codes from number `at` on stand for, as float32."""
    floats = ir.VectorType(F32, lanes)
    if form == _INT8:
        return b.sitofp(llvm.read(b, codes, ir.VectorType(I8, lanes), at), floats)
    # A small float is put in the low bits of a float16's exponent and the high ones of its
    # fraction. It then lacks only a power of two, also where it is subnormal.
    words = ir.VectorType(I16, lanes)
    if form == _FP8:
        # Widened with its sign, which so reaches the top bit.
        bits = b.sext(llvm.read(b, codes, ir.VectorType(I8, lanes), at), words)
        bits = b.and_(b.shl(bits, like(bits, 7)), like(bits, -0x4080))
        lacking = 2.0**8
    else:
        bits = _nibbles(b, codes, at, lanes)
        bits = b.ashr(b.shl(bits, like(bits, 12)), like(bits, 3))
        bits = b.and_(bits, like(bits, -0x7200))
        lacking = 2.0**14
    # `read_floats` knows how to widen float16 on a processor that has no instruction for it.
    values = llvm.read_floats(b, cgutils.alloca_once_value(b, bits), llvm.FLOAT16, lanes)
    return b.fmul(values, like(values, lacking))


def _scale(b: Any, scales: Any, at: Any, form: int) -> Any:
    if form != _MXFP4:
        return llvm.read(b, scales, F32, b.mul(at, I64(4)))
    # It is an exponent. The lowest is 2**-127, which float32 holds as a fraction.
    bits = b.shl(b.zext(llvm.read(b, scales, I8, at), I32), I32(23))
    return b.bitcast(b.select(b.icmp_signed("==", bits, I32(0)), I32(1 << 22), bits), F32)


def _write(b: Any, target: Any, x: Any, dtype: int, scale: Any) -> None:
    if dtype != BFLOAT16 or not llvm.HAS_PAIRS or x.type.count != _LANES:
        llvm.write_floats(b, target, x, dtype)
        return
    # The processor rounds in a quarter of the time, but would flush a subnormal result.
    with b.if_else(b.fcmp_ordered(">", scale, F32(2.0**-100)), likely=True) as (normal, tiny):
        with normal:
            for first in range(0, _LANES, 16):
                part = llvm.shuffle(b, x, x, range(first, first + 16))
                llvm.write(b, target, llvm.to_bfloat16(b, part), 2 * first)
        with tiny:
            llvm.write_floats(b, target, x, dtype)


def _emit_piece(
    b: Any, codes: Any, at: Any, scale: Any, target: Any, form: int, dtype: int, lanes: int
) -> None:
    def through_floats() -> None:
        x = b.fmul(_values(b, codes, at, form, lanes), llvm.splat(b, scale, lanes))
        _write(b, target, x, dtype, scale)

    if (form, dtype, lanes) != (_MXFP4, BFLOAT16, _LANES):
        through_floats()
        return
    exponent = b.lshr(b.bitcast(scale, I32), I32(23))
    is_usual = b.icmp_unsigned("<=", b.sub(exponent, I32(2)), I32(250))  # from 2 to 252
    with b.if_else(is_usual, likely=True) as (usual, extreme):
        with usual:
            llvm.write(b, target, _scaled_nibbles(b, _nibbles(b, codes, at, lanes), exponent))
        with extreme:
            through_floats()


def _emit_row(b: Any, job: list[Any], row: Any, target: Any, form: int, dtype: int) -> None:
    """Positions count the stored codes, so they start at the offset."""
    size = I64(2 if dtype == BFLOAT16 else 4)
    codes = b.add(job[_CODES], b.mul(row, job[_STRIDE]))
    first_scale = b.mul(row, job[_BLOCKS])
    target = b.sub(target, b.mul(job[_OFFSET], size))
    end = b.add(job[_OFFSET], job[_WIDTH])
    vectors_from, vectors_to = job[_VECTORS_FROM], job[_VECTORS_TO]
    for lanes, first, last in (
        (1, job[_OFFSET], vectors_from),
        (_LANES, vectors_from, vectors_to),
        (1, vectors_to, end),
    ):
        with llvm.loop(b, first, last, lanes) as at:
            block = b.udiv(at, job[_BLOCK]) if lanes == 1 else b.lshr(at, job[_BLOCK_BITS])
            byte = b.lshr(at, I64(1)) if form == _MXFP4 else at
            llvm.prefetch(b, b.add(codes, byte), 2, _CODES_AHEAD)
            scale = _scale(b, job[_SCALES], b.add(first_scale, block), form)
            _emit_piece(b, codes, at, scale, b.add(target, b.mul(at, size)), form, dtype, lanes)


@operation()
def _unpack_rows(b: Any, address: Any, first: Any, count: Any, target: Any) -> None:
    job = [llvm.read(b, address, I64, 8 * word) for word in range(_OFFSET + 1)]
    for form in llvm.cases(b, job[_FORM], range(len(_FORMS))):
        for dtype in llvm.cases(b, job[_DTYPE], (FLOAT32, BFLOAT16)):
            row_bytes = b.mul(job[_WIDTH], I64(2 if dtype == BFLOAT16 else 4))
            with llvm.loop(b, I64(0), count) as row:
                place = b.add(target, b.mul(row, row_bytes))
                _emit_row(b, job, b.add(first, row), place, form, dtype)


@jit.helper
def _row_bytes(job: int) -> int:
    return get_int(job, _WIDTH) * (2 if get_int(job, _DTYPE) == BFLOAT16 else 4)


@jit.native_kernel
def _unpack(job: int) -> None:
    height = get_int(job, _HEIGHT)
    bounds = get_int(job, _BOUNDS)
    share = 1 + _TASK_ELEMENTS // max(get_int(job, _WIDTH), 1)
    while True:
        first = claim(job, _CLAIMED) * share
        if first >= get_int(job, _ROWS):
            return
        for row in range(first, min(first + share, get_int(job, _ROWS))):
            if get_int(bounds, row // height) < get_int(bounds, row // height + 1):
                _unpack_rows(job, row, numba.int64(1), get_int(job, _OUT) + row * _row_bytes(job))


@jit.native_kernel
def _write_rows(request: int) -> None:
    job = get_int(request, 0)
    first = (get_int(request, 1) - get_int(job, _OUT)) // _row_bytes(job)
    _unpack_rows(job, first, get_int(request, 2), get_int(request, 3))
