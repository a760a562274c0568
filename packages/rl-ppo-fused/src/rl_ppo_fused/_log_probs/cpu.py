"""The CPU kernels. They read the logits once in each direction.

One thread does a whole row, or a whole part of it, so its bits depend on nothing else in the call.
"""

from typing import Any

import torch
from numba import float32, types
from torch import Tensor

from .._common import simd
from .._common.jobs import BLOCK, block_buffer, describe, run_job
from .._common.rows import Rows
from .._common.simd import LANES, get_float, set_float, splat
from .._runtime.jit import native_kernel
from .._runtime.llvm import FLOAT32
from .._runtime.memory import claim, get_int
from .._runtime.vectors import multiply
from . import cpu_blocks as blocks
from .cpu_blocks import accumulate, add_weighted, item_size, read_block
from .softmax import LOWEST, PARTIALS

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


@native_kernel
def _partials_job(job: int) -> None:
    tokens = get_int(job, TOKENS)
    parts = get_int(job, PARTS)
    width = get_int(job, COLUMNS)
    dtype = get_int(job, LOGITS_DTYPE)
    cap = float32(simd.get_double(job, CAP))
    masks = get_int(job, MASK)
    ids = get_int(job, KEPT_IDS)
    offsets = get_int(job, KEPT_OFFSETS)
    size = item_size(dtype)
    block = block_buffer()
    # A literal 0 could make numba compile each helper a second time, for that constant.
    nothing = types.int64(0)

    while True:
        row, part = divmod(claim(job, 0), parts)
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
        # The entropy ignores the mask. Without it, blocks that keep nothing are never read.
        whole_row = get_int(job, ENTROPY) != 0 or blocks.keeps_all(masks, ids, low)
        sums = kept_sums = (float32(LOWEST), 0.0, 0.0)

        for start in range(0, columns if whole_row or masks else 0, BLOCK):
            count = min(BLOCK, columns - start)
            upcoming = logits + size * (start + BLOCK)
            masked = masks != 0 and blocks.may_keep(mask + start, count, target - start)
            if not (whole_row or masked):
                continue
            top = read_block(block, logits + size * start, dtype, count, cap)
            if whole_row:
                sums = accumulate(sums, block, count, top, scale, upcoming, size)
            if masked:
                top = blocks.apply_mask(block, mask + start, count, target - start)
                kept_sums = accumulate(kept_sums, block, count, top, scale, upcoming, size)
        # The kept ids are those of the whole vocabulary, and only some are in this part.
        low = blocks.kept_from(ids, low, end, first_id)
        high = blocks.kept_from(ids, low, end, first_id + columns)
        for start in range(low, high, BLOCK):
            count = min(BLOCK, high - start)
            top = blocks.gather_kept(block, logits, dtype, ids + 8 * start, count, first_id, cap)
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


@native_kernel
def _gradient_job(job: int) -> None:
    tokens = get_int(job, TOKENS)
    width = get_int(job, COLUMNS)
    first_id = get_int(job, FIRST_ID)
    dtype = get_int(job, LOGITS_DTYPE)
    cap = float32(simd.get_double(job, CAP))
    masks = get_int(job, MASK)
    ids = get_int(job, KEPT_IDS)
    offsets = get_int(job, KEPT_OFFSETS)
    out_dtype = get_int(job, OUT_DTYPE)
    per_row = get_int(job, PER_ROW)
    size, out_size = item_size(dtype), item_size(out_dtype)
    block = block_buffer()
    picked = block_buffer()
    spare = block_buffer()
    slopes = block_buffer()
    zero = float32(0)
    nothing = types.int64(0)
    row = nothing - 1
    run = get_int(job, RUN)

    while True:
        row = row + 1 if (row + 1) % run else run * claim(job, 0)
        if row >= tokens:
            return
        columns = max(0, min(width, get_int(get_int(job, LIMITS), row) - first_id))
        logits = get_int(job, LOGITS) + row * get_int(job, LOGITS_STRIDE)
        out = get_int(job, OUT) + row * get_int(job, OUT_STRIDE)
        mask = masks + row * get_int(job, MASK_STRIDE)
        target = get_int(get_int(job, TARGETS), row) - first_id
        scale = get_float(get_int(job, SCALES), row)
        top = get_float(per_row, row)
        level = get_float(per_row, tokens + row)
        slope = get_float(per_row, 2 * tokens + row)
        kept_top = get_float(per_row, 3 * tokens + row)
        kept_level = get_float(per_row, 4 * tokens + row)
        low = end = nothing
        if offsets:
            low, end = get_int(offsets, row), get_int(offsets, row + 1)
        whole_row = get_int(job, ENTROPY) != 0 or blocks.keeps_all(masks, ids, low)
        low = blocks.kept_from(ids, low, end, first_id)

        for start in range(0, columns, BLOCK):
            count = min(BLOCK, columns - start)
            destination = out + out_size * start
            ahead = logits + size * (start + BLOCK), size, destination + out_size * BLOCK, out_size
            # Whole vectors of float32 go straight out. The rest would overrun the row or need
            # rounding.
            grad = destination if out_dtype == FLOAT32 and count % LANES == 0 else spare

            # Everything is read before `grad` is written, as that may be the logits' own memory.
            kept = blocks.kept_from(ids, low, end, first_id + start + count) - low
            masked = masks != 0 and blocks.may_keep(mask + start, count, target - start)
            has_target = start <= target < start + count
            is_plain = whole_row and count == BLOCK and dtype == out_dtype
            if is_plain and not (kept or masked or has_target or cap):
                source = logits + size * start
                blocks.write_weighted(destination, source, dtype, top, scale, level, slope)
                continue
            if kept:
                blocks.gather_kept(picked, logits, dtype, ids + 8 * low, kept, first_id, cap)
                add_weighted(
                    picked, nothing, picked, kept, kept_top, scale, kept_level, zero, ahead
                )
            capped = cap != 0 and (whole_row or masked or kept != 0)
            if whole_row or masked or capped:
                read_block(block, logits + size * start, dtype, count, cap)
            if capped:
                blocks.cap_slopes(slopes, block, count, cap)

            if whole_row:
                add_weighted(grad, nothing, block, count, top, scale, level, slope, ahead)
            else:
                for i in range(0, count, LANES):
                    simd.store(grad + 4 * i, splat(0))
            if masked:
                blocks.apply_mask(block, mask + start, count, target - start)
                add_weighted(grad, grad, block, count, kept_top, scale, kept_level, zero, ahead)
            for i in range(kept):
                column = get_int(ids, low + i) - first_id - start
                set_float(grad, column, get_float(grad, column) + get_float(picked, i))
            low += kept
            if has_target:
                at_target = get_float(per_row, 5 * tokens + row)
                set_float(grad, target - start, get_float(grad, target - start) + at_target)
            for i in range(0, 4 * count if capped else 0, 4 * LANES):
                simd.store(grad + i, multiply(simd.load(grad + i), simd.load(slopes + i)))
            if grad == spare:
                blocks.write_block(destination, out_dtype, spare, count)
        # Columns past the row's vocabulary are padding, and get no gradient.
        simd.zero_bytes(out + out_size * columns, out_size * (width - columns))
