"""The CPU kernels. They read the logits once in each direction.

One thread does a whole row, or a whole part of it, so its bits depend on nothing else in the call.
"""

from typing import Any

import numba
import torch
from numba import float32, types
from torch import Tensor

from . import _simd as simd
from ._jit import cached_if_possible
from ._numba_blocks import (
    BLOCK,
    accumulate,
    add_weighted,
    apply_mask,
    block_buffer,
    cap_slopes,
    describe,
    gather_kept,
    item_size,
    keeps_all,
    kept_from,
    may_keep,
    read_block,
    run_job,
    write_block,
)
from ._rows import Rows
from ._simd import FLOAT32, LANES, get_float, get_int, set_float, splat
from ._softmax import LOWEST, PARTIALS

# The fields of a job. COLUMNS are those of one part. RUN is how many rows of the gradient a thread
# takes at once: two threads that meet on a fresh huge page would each clear it.
(
    TOKENS, PARTS, COLUMNS, FIRST_ID, CAP, ENTROPY, TARGETS, SCALES, LIMITS, MASK, MASK_STRIDE,
    KEPT_IDS, KEPT_OFFSETS, PER_ROW, LOGITS, LOGITS_STRIDE, LOGITS_DTYPE, OUT, OUT_STRIDE,
    OUT_DTYPE, RUN,
) = range(1, 22)  # fmt: skip


def partials(logits: Tensor, rows: Rows, entropy: bool, parts: int = 1) -> Tensor:
    out = logits.new_empty(parts, PARTIALS, len(logits), dtype=torch.float32)
    _launch(_partials_job, logits, rows, entropy, parts, out, logits)
    return out


def gradient(logits: Tensor, rows: Rows, coefficients: Tensor, entropy: bool, out: Tensor) -> None:
    _launch(_gradient_job, logits, rows, entropy, 1, coefficients.float().contiguous(), out)


def _launch(
    kernel: Any, logits: Tensor, rows: Rows, entropy: bool, parts: int, per_row: Tensor, out: Tensor
) -> None:
    tokens, columns = logits.shape
    run_job(
        *(kernel, tokens * parts, tokens * columns),
        *(tokens, parts, columns // parts, rows.first_id, float(rows.cap), entropy),
        *(rows.targets, rows.scale, rows.limits),
        *(rows.mask, None if rows.mask is None else rows.mask.stride(0)),
        *(rows.kept_ids, rows.kept_offsets, per_row, *describe(logits), *describe(out)),
        max(1, tokens // (4 * torch.get_num_threads())),
    )


@cached_if_possible(numba.cfunc, types.void(types.int64))
def _partials_job(job: int) -> None:
    tokens, parts, width = get_int(job, TOKENS), get_int(job, PARTS), get_int(job, COLUMNS)
    dtype, cap = get_int(job, LOGITS_DTYPE), float32(simd.get_double(job, CAP))
    masks, ids, offsets = get_int(job, MASK), get_int(job, KEPT_IDS), get_int(job, KEPT_OFFSETS)
    size, block, nothing = item_size(dtype), block_buffer(), types.int64(0)

    while True:
        row, part = divmod(simd.take_ticket(job), parts)
        if row >= tokens:
            return
        first_id = get_int(job, FIRST_ID) + part * width
        columns = min(width, get_int(get_int(job, LIMITS), row) - first_id)
        logits = get_int(job, LOGITS) + row * get_int(job, LOGITS_STRIDE) + size * part * width
        mask = masks + row * get_int(job, MASK_STRIDE) + part * width
        target = get_int(get_int(job, TARGETS), row) - first_id
        scale = get_float(get_int(job, SCALES), row)
        low = end = nothing
        if offsets:
            low, end = get_int(offsets, row), get_int(offsets, row + 1)
        whole_row = get_int(job, ENTROPY) != 0 or keeps_all(masks, ids, low)
        sums = kept_sums = (float32(LOWEST), 0.0, 0.0)

        for start in range(0, columns if whole_row or masks else 0, BLOCK):
            count = min(BLOCK, columns - start)
            upcoming = logits + size * (start + BLOCK)
            masked = masks != 0 and may_keep(mask + start, count, target - start)
            if not (whole_row or masked):
                continue
            top = read_block(block, logits + size * start, dtype, count, cap)
            if whole_row:
                sums = accumulate(sums, block, count, top, scale, upcoming, size)
            if masked:
                top = apply_mask(block, mask + start, count, target - start)
                kept_sums = accumulate(kept_sums, block, count, top, scale, upcoming, size)
        low = kept_from(ids, low, end, first_id)
        high = kept_from(ids, low, end, first_id + columns)
        for start in range(low, high, BLOCK):
            count = min(BLOCK, high - start)
            top = gather_kept(block, logits, dtype, ids + 8 * start, count, first_id, cap)
            kept_sums = accumulate(kept_sums, block, count, top, scale, block, size)

        out = get_int(job, PER_ROW) + 4 * (part * PARTIALS * tokens + row)
        set_float(out, 0, sums[0])
        set_float(out, tokens, sums[1])
        set_float(out, 2 * tokens, sums[2])
        set_float(out, 3 * tokens, kept_sums[0])
        set_float(out, 4 * tokens, kept_sums[1])
        set_float(out, 5 * tokens, 0)
        if 0 <= target < columns:
            read_block(block, logits + size * target, dtype, nothing + 1, cap)
            set_float(out, 5 * tokens, get_float(block, 0))


@cached_if_possible(numba.cfunc, types.void(types.int64))
def _gradient_job(job: int) -> None:
    tokens, width, first_id = get_int(job, TOKENS), get_int(job, COLUMNS), get_int(job, FIRST_ID)
    dtype, cap = get_int(job, LOGITS_DTYPE), float32(simd.get_double(job, CAP))
    masks, ids, offsets = get_int(job, MASK), get_int(job, KEPT_IDS), get_int(job, KEPT_OFFSETS)
    out_dtype, per_row = get_int(job, OUT_DTYPE), get_int(job, PER_ROW)
    size, out_size = item_size(dtype), item_size(out_dtype)
    block, picked, spare, slopes = block_buffer(), block_buffer(), block_buffer(), block_buffer()
    zero, nothing = float32(0), types.int64(0)
    row, run = nothing - 1, get_int(job, RUN)

    while True:
        row = row + 1 if (row + 1) % run else run * simd.take_ticket(job)
        if row >= tokens:
            return
        columns = max(0, min(width, get_int(get_int(job, LIMITS), row) - first_id))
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
            low, end = get_int(offsets, row), get_int(offsets, row + 1)
        whole_row = get_int(job, ENTROPY) != 0 or keeps_all(masks, ids, low)
        low = kept_from(ids, low, end, first_id)

        for start in range(0, columns, BLOCK):
            count = min(BLOCK, columns - start)
            destination = out + out_size * start
            ahead = logits + size * (start + BLOCK), size, destination + out_size * BLOCK, out_size
            grad = destination if out_dtype == FLOAT32 and count % LANES == 0 else spare

            # Everything is read before `grad` is written, as that may be the logits' own memory.
            kept = kept_from(ids, low, end, first_id + start + count) - low
            if kept:
                gather_kept(picked, logits, dtype, ids + 8 * low, kept, first_id, cap)
                add_weighted(
                    picked, nothing, picked, kept, kept_top, scale, kept_level, zero, ahead
                )
            masked = masks != 0 and may_keep(mask + start, count, target - start)
            capped = cap != 0 and (whole_row or masked or kept != 0)
            if whole_row or masked or capped:
                read_block(block, logits + size * start, dtype, count, cap)
            if capped:
                cap_slopes(slopes, block, count, cap)

            if whole_row:
                add_weighted(grad, nothing, block, count, top, scale, level, slope, ahead)
            else:
                for i in range(0, count, LANES):
                    simd.store(grad + 4 * i, splat(0))
            if masked:
                apply_mask(block, mask + start, count, target - start)
                add_weighted(grad, grad, block, count, kept_top, scale, kept_level, zero, ahead)
            for i in range(kept):
                column = get_int(ids, low + i) - first_id - start
                set_float(grad, column, get_float(grad, column) + get_float(picked, i))
            low += kept
            if start <= target < start + count:
                at_target = get_float(per_row, 5 * tokens + row)
                set_float(grad, target - start, get_float(grad, target - start) + at_target)
            for i in range(0, 4 * count if capped else 0, 4 * LANES):
                simd.store(grad + i, simd.multiply(simd.load(grad + i), simd.load(slopes + i)))
            if grad == spare:
                write_block(destination, out_dtype, spare, count)
        simd.zero_bytes(out + out_size * columns, out_size * (width - columns))
