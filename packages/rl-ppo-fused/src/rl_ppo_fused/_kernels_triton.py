"""The CUDA kernels."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _softmax
from ._rows import Rows

BLOCK = 4096
KEPT_BLOCK = 256
WARPS = 8
_LOWEST = tl.constexpr(_softmax.LOWEST)
_FLOOR = tl.constexpr(-200.0)  # exp gives 0 here, and 0 * _FLOOR is not NaN as 0 * -inf is


def partials(logits: Tensor, rows: Rows, entropy: bool) -> Tensor:
    out = logits.new_empty(_softmax.PARTIALS, len(logits), dtype=torch.float32)
    with _on(logits.device):
        partials_kernel[(len(logits),)](
            per_row=out,
            **_shared_arguments(logits, rows),
            **_dense_arguments(rows, entropy),
            kept_ids=rows.kept_ids,
            kept_offsets=rows.kept_offsets,
            ENTROPY=entropy,
            KEPT_BLOCK=KEPT_BLOCK,
        )
    return out


def gradient(logits: Tensor, rows: Rows, coefficients: Tensor, entropy: bool, out: Tensor) -> None:
    tokens, columns = logits.shape
    shared = _shared_arguments(logits, rows)
    shared |= {
        "per_row": coefficients.float().contiguous(),
        "out": out,
        "out_stride": out.stride(0),
    }
    dense = gradient_kernel[(tokens * triton.cdiv(columns, BLOCK),)]
    with _on(logits.device):
        if rows.kept_ids is None:
            dense(**shared, **_dense_arguments(rows, entropy))
            return
        # `out` may be the logits, so the kept columns are read before the dense pass writes.
        kept = {
            "kept_ids": rows.kept_ids,
            "kept_offsets": rows.kept_offsets,
            "staged": torch.empty_like(rows.kept_ids, dtype=torch.float32),
            "WHOLE_ROW": entropy,
            "KEPT_BLOCK": KEPT_BLOCK,
        }
        kept_gradient_kernel[(tokens,)](**shared, **kept, SCATTER=False)
        dense(**shared, **_dense_arguments(rows, entropy))
        kept_gradient_kernel[(tokens,)](**shared, **kept, SCATTER=True)


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _shared_arguments(logits: Tensor, rows: Rows) -> dict[str, Any]:
    return {
        "logits": logits,
        "logits_stride": logits.stride(0),
        "tokens": logits.shape[0],
        "columns": logits.shape[1],
        "first_id": rows.first_id,
        "targets": rows.targets,
        "scales": rows.scale,
    }


def _dense_arguments(rows: Rows, entropy: bool) -> dict[str, Any]:
    return {
        "mask": None if rows.mask is None else rows.mask.view(torch.uint8),
        "mask_stride": 0 if rows.mask is None else rows.mask.stride(0),
        "WHOLE_ROW": entropy or not rows.restricted,
        "BLOCK": BLOCK,
        "num_warps": WARPS,
    }


# Values that change from call to call must not each get a compiled kernel of their own.
_kernel = triton.jit(
    do_not_specialize=["tokens", "first_id"], do_not_specialize_on_alignment=["targets", "scales"]
)


@triton.jit
def _shifted(x: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    d = (x - top) * scale
    return tl.where(d < _FLOOR, _FLOOR, d)  # unlike maximum, this keeps NaN


@triton.jit
def _accumulate(
    top: tl.tensor, masses: tl.tensor, moments: tl.tensor, x: tl.tensor, scale: tl.tensor
) -> tuple:
    """Adds a block to the row's maximum, and to each lane's sums of e and of e * d."""
    new_top = tl.maximum(top, tl.max(x, 0))
    shift = _shifted(top, new_top, scale)
    factor = tl.exp(shift)
    d = _shifted(x, new_top, scale)
    e = tl.exp(d)
    return new_top, masses * factor + e, (moments + masses * shift) * factor + e * d


@triton.jit
def _pairwise_sum(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The order of `tl.sum` follows the register layout, which follows the inputs' alignment."""
    for level in tl.static_range(1, 16):
        if SIZE >> level:
            x = tl.sum(tl.reshape(x, [SIZE >> level, 2]), 1)
    return tl.sum(x, 0)


@_kernel
def partials_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    first_id: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    per_row: tl.tensor,
    mask: tl.tensor,
    mask_stride: tl.tensor,
    kept_ids: tl.tensor,
    kept_offsets: tl.tensor,
    WHOLE_ROW: tl.constexpr,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
    KEPT_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    target = (tl.load(targets + row) - first_id).to(tl.int32)
    scale = tl.load(scales + row)
    top = tl.full([], _LOWEST, tl.float32)
    kept_top = top
    masses = tl.zeros([BLOCK], tl.float32)
    moments = masses
    kept_masses = masses

    if WHOLE_ROW or mask is not None:
        for start in range(0, columns, BLOCK):
            column = start + tl.arange(0, BLOCK)
            inside = column < columns
            x = tl.load(logits + column, inside, float("-inf")).to(tl.float32)
            if WHOLE_ROW:
                top, masses, moments = _accumulate(top, masses, moments, x, scale)
            if mask is not None:
                kept = (tl.load(mask + row * mask_stride + column, inside, 0) != 0) | (
                    column == target
                )
                x = tl.where(kept, x, float("-inf"))
                kept_top, kept_masses, _ = _accumulate(kept_top, kept_masses, kept_masses, x, scale)

    if kept_ids is None:
        kept_mass = _pairwise_sum(kept_masses, BLOCK)
    else:
        # Counted from the first id in these columns, so that lanes do not depend on other shards.
        low, high = _kept_range(kept_ids, kept_offsets, row, first_id, columns)
        lanes = tl.zeros([KEPT_BLOCK], tl.float32)
        for first in range(low, high, KEPT_BLOCK):
            index = first + tl.arange(0, KEPT_BLOCK)
            ids = tl.load(kept_ids + index, index < high, 0)
            values = tl.load(logits + (ids - first_id), index < high, float("-inf")).to(tl.float32)
            kept_top, lanes, _ = _accumulate(kept_top, lanes, lanes, values, scale)
        kept_mass = _pairwise_sum(lanes, KEPT_BLOCK)

    at_target = tl.load(logits + target, (target >= 0) & (target < columns), 0.0)
    tl.store(per_row + row, top)
    tl.store(per_row + row + tokens, _pairwise_sum(masses, BLOCK))
    tl.store(per_row + row + 2 * tokens, _pairwise_sum(moments, BLOCK) if ENTROPY else 0.0)
    tl.store(per_row + row + 3 * tokens, kept_top)
    tl.store(per_row + row + 4 * tokens, kept_mass)
    tl.store(per_row + row + 5 * tokens, at_target.to(tl.float32))


@triton.jit
def _kept_from(ids: tl.tensor, low: tl.tensor, high: tl.tensor, first_id: tl.tensor) -> tl.tensor:
    """The first index in `[low, high)` of the ascending `ids` that has `first_id` or more."""
    while low < high:
        middle = (low + high) >> 1
        below = tl.load(ids + middle) < first_id
        low = tl.where(below, middle + 1, low)
        high = tl.where(below, high, middle)
    return low


@triton.jit
def _kept_range(
    ids: tl.tensor, offsets: tl.tensor, row: tl.tensor, first_id: tl.tensor, columns: tl.tensor
) -> tuple:
    end = tl.load(offsets + row + 1)
    low = _kept_from(ids, tl.load(offsets + row), end, first_id)
    return low, _kept_from(ids, low, end, first_id + columns)


@triton.jit
def _whole_row_term(
    x: tl.tensor, per_row: tl.tensor, tokens: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    d = _shifted(x, tl.load(per_row), scale)
    return tl.exp(d) * (tl.load(per_row + tokens) + tl.load(per_row + 2 * tokens) * d)


@triton.jit
def _kept_term(x: tl.tensor, per_row: tl.tensor, tokens: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.exp(_shifted(x, tl.load(per_row + 3 * tokens), scale)) * tl.load(per_row + 4 * tokens)


@_kernel
def gradient_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    first_id: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    per_row: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    mask: tl.tensor,
    mask_stride: tl.tensor,
    WHOLE_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block of one row. With sparse kept ids, their columns are put right afterwards."""
    blocks = tl.cdiv(columns, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = column < columns
    is_target = column == (tl.load(targets + row) - first_id).to(tl.int32)
    scale = tl.load(scales + row)

    grad = tl.zeros([BLOCK], tl.float32)
    if WHOLE_ROW or mask is not None:
        x = tl.load(logits + row * logits_stride + column, inside, float("-inf")).to(tl.float32)
        if WHOLE_ROW:
            grad = _whole_row_term(x, per_row + row, tokens, scale)
        if mask is not None:
            kept = (tl.load(mask + row * mask_stride + column, inside, 0) != 0) | is_target
            grad += _kept_term(tl.where(kept, x, float("-inf")), per_row + row, tokens, scale)
    grad += tl.where(is_target, tl.load(per_row + row + 5 * tokens), 0.0)
    tl.store(out + row * out_stride + column, grad.to(out.dtype.element_ty), inside)


@_kernel
def kept_gradient_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    first_id: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    per_row: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    kept_ids: tl.tensor,
    kept_offsets: tl.tensor,
    staged: tl.tensor,
    WHOLE_ROW: tl.constexpr,
    SCATTER: tl.constexpr,
    KEPT_BLOCK: tl.constexpr,
) -> None:
    """Puts the whole gradient of a row's kept ids in `staged`, or scatters it from there."""
    row = tl.program_id(0).to(tl.int64)
    scale = tl.load(scales + row)
    low, high = _kept_range(kept_ids, kept_offsets, row, first_id, columns)
    for first in range(low, high, KEPT_BLOCK):
        index = first + tl.arange(0, KEPT_BLOCK)
        inside = index < high
        ids = tl.load(kept_ids + index, inside, 0)
        if SCATTER:
            grad = tl.load(staged + index, inside, 0.0).to(out.dtype.element_ty)
            tl.store(out + row * out_stride + (ids - first_id), grad, inside)
        else:
            source = logits + row * logits_stride + (ids - first_id)
            x = tl.load(source, inside, float("-inf")).to(tl.float32)
            grad = _kept_term(x, per_row + row, tokens, scale)
            if WHOLE_ROW:
                grad += _whole_row_term(x, per_row + row, tokens, scale)
            at_target = tl.load(per_row + row + 5 * tokens)
            grad += tl.where(ids == tl.load(targets + row), at_target, 0.0)
            tl.store(staged + index, grad, inside)
