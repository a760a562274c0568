"""The CPU kernels.

A row is read from memory once, a block at a time, into a float32 buffer in the L1 cache, where
all the work on it happens. Sums are float32 within a lane of a block and float64 beyond. One
thread does a whole row, so its bits depend on nothing else in the call.
"""

import ctypes
import math
from typing import Any

import numba
import torch
from numba import float32, float64, types
from numba.extending import register_jitable
from torch import Tensor

from . import _simd as simd
from ._jit import cached_if_possible
from ._rows import Rows
from ._simd import BFLOAT16, FLOAT16, FLOAT32, LANES, get_float, get_int, set_float, splat
from ._softmax import LOWEST, PARTIALS
from ._threads import run_native

BLOCK = 1024
_ELEMENTS_PER_THREAD = 1 << 16
_DTYPE_CODES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}

# The int64 fields of a job. Tensors are addresses, 0 if absent, and strides are in bytes.
(
    NEXT_ROW, TOKENS, COLUMNS, FIRST_ID, ENTROPY, TARGETS, SCALES, MASK, MASK_STRIDE, KEPT_IDS,
    KEPT_OFFSETS, PER_ROW, LOGITS, LOGITS_STRIDE, LOGITS_DTYPE, OUT, OUT_STRIDE, OUT_DTYPE,
) = range(18)  # fmt: skip


def partials(logits: Tensor, rows: Rows, entropy: bool) -> Tensor:
    out = logits.new_empty(PARTIALS, len(logits), dtype=torch.float32)
    _launch(_partials_job, logits, rows, entropy, out, logits)
    return out


def gradient(logits: Tensor, rows: Rows, coefficients: Tensor, entropy: bool, out: Tensor) -> None:
    _launch(_gradient_job, logits, rows, entropy, coefficients.float().contiguous(), out)


def _launch(
    kernel: Any, logits: Tensor, rows: Rows, entropy: bool, per_row: Tensor, out: Tensor
) -> None:
    def address(tensor: Tensor | None) -> int:
        return 0 if tensor is None else tensor.data_ptr()

    def matrix(tensor: Tensor) -> tuple[int, int, int]:
        return tensor.data_ptr(), tensor.stride(0) * tensor.itemsize, _DTYPE_CODES[tensor.dtype]

    fields = (
        *(0, *logits.shape, rows.first_id, entropy, address(rows.targets), address(rows.scale)),
        *(address(rows.mask), 0 if rows.mask is None else rows.mask.stride(0)),
        *(address(rows.kept_ids), address(rows.kept_offsets), address(per_row)),
        *(*matrix(logits), *matrix(out)),
    )
    job = (ctypes.c_int64 * len(fields))(*fields)
    worthwhile = min(len(logits), logits.numel() // _ELEMENTS_PER_THREAD)
    run_native(
        kernel.address, ctypes.addressof(job), max(1, min(torch.get_num_threads(), worthwhile))
    )


_helper = register_jitable(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)
_block_buffer = simd.stack_buffer(4 * BLOCK)


@_helper
def _item_size(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 2


@_helper
def _read_block(block: int, source: int, dtype: int, count: int) -> float:
    """Widens `count` logits into `block`, pads it with -inf, and returns their maximum."""
    top = splat(LOWEST)
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        if dtype == FLOAT32:
            x = simd.load(source + 4 * i)
        elif dtype == BFLOAT16:
            x = simd.load_bfloat16(source + 2 * i)
        else:
            x = simd.load_float16(source + 2 * i)
        simd.store(block + 4 * i, x)
        top = simd.maximum(x, top)
    if whole < count:
        simd.store(block + 4 * whole, splat(-math.inf))
        for i in range(whole, count):
            set_float(block, i, simd.read_element(source + _item_size(dtype) * i, dtype))
        top = simd.maximum(simd.load(block + 4 * whole), top)
    return simd.lane_max(top)


@_helper
def _write_block(destination: int, dtype: int, block: int, count: int) -> None:
    """Narrows `count` values of `block` into `destination`. May overwrite `block`."""
    # The last vector of a row must not spill over its end, so such a block is narrowed in place.
    target = block if count % LANES else destination
    for i in range(0, count, LANES):
        x = simd.load(block + 4 * i)
        if dtype == FLOAT32:
            simd.store(target + 4 * i, x)
        elif dtype == BFLOAT16:
            simd.store_bfloat16(target + 2 * i, x)
        else:
            simd.store_float16(target + 2 * i, x)
    if count % LANES:
        simd.copy_bytes(destination, block, _item_size(dtype) * count)


@_helper
def _may_keep(mask: int, count: int, target: int) -> bool:
    """False if a block surely keeps nothing, as most do under top-k or top-p."""
    found = count % LANES != 0 or 0 <= target < count
    for i in range(0, count - count % LANES, LANES):
        simd.prefetch(mask + BLOCK + i)
        found |= simd.any_kept(mask + i)
    return found


@_helper
def _apply_mask(block: int, mask: int, count: int, target: int) -> float:
    """Sets what is neither kept nor the target to -inf, and returns the maximum of the rest."""
    if count % LANES or 0 <= target < count:
        copy = _block_buffer()
        simd.copy_bytes(copy, mask, count)
        if 0 <= target < count:
            simd.set_byte(copy + target, 1)
        for i in range(count, count + -count % LANES):
            simd.set_byte(copy + i, 0)
        mask = copy
    top = splat(LOWEST)
    for i in range(0, count, LANES):
        x = simd.where_kept(simd.load(block + 4 * i), mask + i)
        simd.store(block + 4 * i, x)
        top = simd.maximum(x, top)
    return simd.lane_max(top)


@_helper
def _kept_from(ids: int, low: int, high: int, first_id: int) -> int:
    """The first index in `[low, high)` of the ascending `ids` that has `first_id` or more."""
    while low < high:
        middle = (low + high) >> 1
        if get_int(ids, middle) < first_id:
            low = middle + 1
        else:
            high = middle
    return low


@_helper
def _gather_kept(block: int, source: int, dtype: int, ids: int, count: int, first_id: int) -> float:
    """`_read_block` for the logits of `count` ids."""
    top = float32(LOWEST)
    simd.store(block + 4 * ((count - 1) & -LANES), splat(-math.inf))
    for i in range(count):
        x = simd.read_element(source + _item_size(dtype) * (get_int(ids, i) - first_id), dtype)
        set_float(block, i, x)
        if x > top:
            top = x
    return top


@_helper
def _accumulate(
    sums: tuple[float, float, float],
    block: int,
    count: int,
    block_top: float,
    scale: float,
    upcoming: int,
    item_size: int,
) -> tuple[float, float, float]:
    """Adds a block to (max x, sum of e, sum of e * d), while fetching the `upcoming` logits."""
    top, mass, moment = sums
    if block_top > top:
        shift = (float64(top) - float64(block_top)) * scale
        factor = math.exp(shift)
        top, mass, moment = block_top, mass * factor, (moment + mass * shift) * factor
    tops, scales, masses, moments = splat(top), splat(scale), splat(0), splat(0)
    for i in range(0, count, LANES):
        simd.prefetch(upcoming + item_size * i)
        simd.prefetch(upcoming + item_size * i + 64)
        d = simd.shifted(simd.load(block + 4 * i), tops, scales)
        e = simd.exp(d)
        masses = simd.add(masses, e)
        moments = simd.fma(e, d, moments)
    return top, mass + simd.lane_sum(masses), moment + simd.lane_sum(moments)


@_helper
def _add_weighted(
    out: int,
    addend: int,
    block: int,
    count: int,
    top: float,
    scale: float,
    level: float,
    slope: float,
    upcoming: int,
    item_size: int,
) -> None:
    """`out = e * (level + slope * d) + addend`, where an `addend` of 0 stands for zeros."""
    tops, scales, levels, slopes = splat(top), splat(scale), splat(level), splat(slope)
    for i in range(0, count, LANES):
        simd.prefetch(upcoming + item_size * i)
        simd.prefetch(upcoming + item_size * i + 64)
        d = simd.shifted(simd.load(block + 4 * i), tops, scales)
        rest = simd.load(addend + 4 * i) if addend else splat(0)
        simd.store(out + 4 * i, simd.fma(simd.exp(d), simd.fma(slopes, d, levels), rest))


@cached_if_possible(numba.cfunc, types.void(types.int64))
def _partials_job(job: int) -> None:
    tokens, columns = get_int(job, TOKENS), get_int(job, COLUMNS)
    first_id, dtype = get_int(job, FIRST_ID), get_int(job, LOGITS_DTYPE)
    masks, ids, offsets = get_int(job, MASK), get_int(job, KEPT_IDS), get_int(job, KEPT_OFFSETS)
    whole_row = get_int(job, ENTROPY) != 0 or (masks == 0 and offsets == 0)
    size, out, block = _item_size(dtype), get_int(job, PER_ROW), _block_buffer()

    while True:
        row = simd.take_ticket(job)
        if row >= tokens:
            return
        logits = get_int(job, LOGITS) + row * get_int(job, LOGITS_STRIDE)
        mask = masks + row * get_int(job, MASK_STRIDE)
        target = get_int(get_int(job, TARGETS), row) - first_id
        scale = get_float(get_int(job, SCALES), row)
        sums = kept_sums = (float32(LOWEST), 0.0, 0.0)

        for start in range(0, columns if whole_row or masks else 0, BLOCK):
            count = min(BLOCK, columns - start)
            upcoming = logits + size * (start + BLOCK)
            masked = masks != 0 and _may_keep(mask + start, count, target - start)
            if not (whole_row or masked):
                continue
            top = _read_block(block, logits + size * start, dtype, count)
            if whole_row:
                sums = _accumulate(sums, block, count, top, scale, upcoming, size)
            if masked:
                top = _apply_mask(block, mask + start, count, target - start)
                kept_sums = _accumulate(kept_sums, block, count, top, scale, upcoming, size)
        if offsets:
            end = get_int(offsets, row + 1)
            low = _kept_from(ids, get_int(offsets, row), end, first_id)
            high = _kept_from(ids, low, end, first_id + columns)
            for start in range(low, high, BLOCK):
                count = min(BLOCK, high - start)
                top = _gather_kept(block, logits, dtype, ids + 8 * start, count, first_id)
                kept_sums = _accumulate(kept_sums, block, count, top, scale, block, size)

        set_float(out, row, sums[0])
        set_float(out, tokens + row, sums[1])
        set_float(out, 2 * tokens + row, sums[2])
        set_float(out, 3 * tokens + row, kept_sums[0])
        set_float(out, 4 * tokens + row, kept_sums[1])
        set_float(out, 5 * tokens + row, 0)
        if 0 <= target < columns:
            set_float(out, 5 * tokens + row, simd.read_element(logits + size * target, dtype))


@cached_if_possible(numba.cfunc, types.void(types.int64))
def _gradient_job(job: int) -> None:
    tokens, columns = get_int(job, TOKENS), get_int(job, COLUMNS)
    first_id, dtype = get_int(job, FIRST_ID), get_int(job, LOGITS_DTYPE)
    masks, ids, offsets = get_int(job, MASK), get_int(job, KEPT_IDS), get_int(job, KEPT_OFFSETS)
    whole_row = get_int(job, ENTROPY) != 0 or (masks == 0 and offsets == 0)
    size, out_dtype, per_row = _item_size(dtype), get_int(job, OUT_DTYPE), get_int(job, PER_ROW)
    block, kept_block, spare = _block_buffer(), _block_buffer(), _block_buffer()
    zero, nothing = float32(0), types.int64(0)

    while True:
        row = simd.take_ticket(job)
        if row >= tokens:
            return
        logits = get_int(job, LOGITS) + row * get_int(job, LOGITS_STRIDE)
        out = get_int(job, OUT) + row * get_int(job, OUT_STRIDE)
        mask = masks + row * get_int(job, MASK_STRIDE)
        target = get_int(get_int(job, TARGETS), row) - first_id
        scale = get_float(get_int(job, SCALES), row)
        top, level = get_float(per_row, row), get_float(per_row, tokens + row)
        slope, kept_top = get_float(per_row, 2 * tokens + row), get_float(per_row, 3 * tokens + row)
        kept_level = get_float(per_row, 4 * tokens + row)
        low = end = nothing
        if offsets:
            end = get_int(offsets, row + 1)
            low = _kept_from(ids, get_int(offsets, row), end, first_id)

        for start in range(0, columns, BLOCK):
            count = min(BLOCK, columns - start)
            upcoming = logits + size * (start + BLOCK)
            destination = out + _item_size(out_dtype) * start
            grad = destination if out_dtype == FLOAT32 and count % LANES == 0 else spare

            # Everything is read before `grad` is written, as that may be the logits' own memory.
            kept = _kept_from(ids, low, end, first_id + start + count) - low
            if kept:
                _gather_kept(kept_block, logits, dtype, ids + 8 * low, kept, first_id)
                _add_weighted(
                    kept_block,
                    nothing,
                    kept_block,
                    kept,
                    kept_top,
                    scale,
                    kept_level,
                    zero,
                    block,
                    size,
                )
            masked = masks != 0 and _may_keep(mask + start, count, target - start)
            if whole_row or masked:
                _read_block(block, logits + size * start, dtype, count)

            if whole_row:
                _add_weighted(grad, nothing, block, count, top, scale, level, slope, upcoming, size)
            else:
                for i in range(0, count, LANES):
                    simd.store(grad + 4 * i, splat(0))
            if masked:
                _apply_mask(block, mask + start, count, target - start)
                _add_weighted(
                    grad, grad, block, count, kept_top, scale, kept_level, zero, upcoming, size
                )
            for i in range(kept):
                column = get_int(ids, low + i) - first_id - start
                set_float(grad, column, get_float(grad, column) + get_float(kept_block, i))
            low += kept
            if start <= target < start + count:
                at_target = get_float(per_row, 5 * tokens + row)
                set_float(grad, target - start, get_float(grad, target - start) + at_target)
            if grad == spare:
                _write_block(destination, out_dtype, spare, count)
