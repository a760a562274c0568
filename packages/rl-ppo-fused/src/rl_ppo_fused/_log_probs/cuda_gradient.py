"""The CUDA kernels of the backward pass."""

import triton
import triton.language as tl

from .cuda_blocks import exp, kept_range, read_logits, reads_whole_row, row_kernel, shifted


@triton.jit
def _through_cap(grad: tl.tensor, x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    if cap is not None:
        tanh = x * tl.div_rn(1.0, cap)
        grad *= tl.fma(tanh, tanh * -1.0, 1.0)
    return grad


@triton.jit
def _whole_row_term(
    x: tl.tensor, per_row: tl.tensor, tokens: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    d = shifted(x, tl.load(per_row), scale)
    return exp(d) * tl.fma(d, tl.load(per_row + 2 * tokens), tl.load(per_row + tokens))


@triton.jit
def _add_kept_term(
    grad: tl.tensor, x: tl.tensor, per_row: tl.tensor, tokens: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    e = exp(shifted(x, tl.load(per_row + 3 * tokens), scale))
    return tl.fma(e, tl.load(per_row + 4 * tokens), grad)


@row_kernel
def gradient_kernel(
    logits: tl.tensor, logits_stride: tl.tensor, tokens: tl.tensor, columns: tl.tensor,
    first_id: tl.tensor, targets: tl.tensor, scales: tl.tensor, limits: tl.tensor, cap: tl.tensor,
    kept_ids: tl.tensor, kept_offsets: tl.tensor, per_row: tl.tensor, out: tl.tensor,
    out_stride: tl.tensor, mask: tl.tensor, mask_stride: tl.tensor, ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One block of one row. With sparse kept ids, their columns are put right afterwards."""
    blocks = tl.cdiv(columns, BLOCK)
    # In 64 bits, as tokens times vocabulary can pass 2^31.
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = column < columns
    is_target = column == (tl.load(targets + row) - first_id).to(tl.int32)
    scale = tl.load(scales + row)

    grad = tl.zeros([BLOCK], tl.float32)
    if reads_whole_row(mask, kept_ids, kept_offsets, row, ENTROPY) | (mask is not None):
        x = read_logits(logits + row * logits_stride + column, inside, cap)
        if ENTROPY or mask is None:
            grad = _whole_row_term(x, per_row + row, tokens, scale)
        if mask is not None:
            kept = (tl.load(mask + row * mask_stride + column, inside, 0) != 0) | is_target
            kept_x = tl.where(kept, x, float("-inf"))
            grad = _add_kept_term(grad, kept_x, per_row + row, tokens, scale)
        grad += tl.where(is_target, tl.load(per_row + row + 5 * tokens), 0.0)
        real = column < (tl.load(limits + row) - first_id).to(tl.int32)
        grad = tl.where(real, _through_cap(grad, x, cap), 0.0)
    tl.store(out + row * out_stride + column, grad.to(out.dtype.element_ty), inside)


@row_kernel
def kept_gradient_kernel(
    logits: tl.tensor, logits_stride: tl.tensor, tokens: tl.tensor, columns: tl.tensor,
    first_id: tl.tensor, targets: tl.tensor, scales: tl.tensor, limits: tl.tensor, cap: tl.tensor,
    kept_ids: tl.tensor, kept_offsets: tl.tensor, per_row: tl.tensor, out: tl.tensor,
    out_stride: tl.tensor, staged: tl.tensor, ENTROPY: tl.constexpr, SCATTER: tl.constexpr,
    KEPT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Puts the whole gradient of a row's kept ids in `staged`, or scatters it from there."""
    row = tl.program_id(0).to(tl.int64)
    scale = tl.load(scales + row)
    real = tl.minimum(columns, (tl.load(limits + row) - first_id).to(tl.int32))
    low, high = kept_range(kept_ids, kept_offsets, row, first_id, real)
    for first in range(low, high, KEPT_BLOCK):
        index = first + tl.arange(0, KEPT_BLOCK)
        inside = index < high
        ids = tl.load(kept_ids + index, inside, 0)
        if SCATTER:
            grad = tl.load(staged + index, inside, 0.0).to(out.dtype.element_ty)
            tl.store(out + row * out_stride + (ids - first_id), grad, inside)
        else:
            x = read_logits(logits + row * logits_stride + (ids - first_id), inside, cap)
            grad = _add_kept_term(0.0, x, per_row + row, tokens, scale)
            if ENTROPY:
                grad += _whole_row_term(x, per_row + row, tokens, scale)
            at_target = tl.load(per_row + row + 5 * tokens)
            grad += tl.where(ids == tl.load(targets + row), at_target, 0.0)
            tl.store(staged + index, _through_cap(grad, x, cap), inside)
