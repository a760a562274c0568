"""Launches the CUDA kernels, and holds that of the forward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.rows import Rows
from . import softmax
from .cuda_blocks import kept_range, on_device, read_logits, reads_whole_row, row_kernel, shifted
from .cuda_gradient import gradient_kernel, kept_gradient_kernel

BLOCK = 4096
KEPT_BLOCK = 256
WARPS = 8
_LOWEST = tl.constexpr(softmax.LOWEST)


def partials(logits: Tensor, rows: Rows, entropy: bool, parts: int = 1) -> Tensor:
    out = logits.new_empty(parts, softmax.PARTIALS, len(logits), dtype=torch.float32)
    with on_device(logits.device):
        partials_kernel[(len(logits), parts)](
            per_row=out,
            **_shared_arguments(logits, rows, entropy) | {"columns": logits.shape[1] // parts},
            **_dense_arguments(rows),
            KEPT_BLOCK=KEPT_BLOCK,
        )
    return out


def gradient(logits: Tensor, rows: Rows, coefficients: Tensor, entropy: bool, out: Tensor) -> None:
    tokens, columns = logits.shape
    shared = _shared_arguments(logits, rows, entropy)
    shared |= {
        "per_row": coefficients.float().contiguous(),
        "out": out,
        "out_stride": out.stride(0),
    }
    dense = gradient_kernel[(tokens * triton.cdiv(columns, BLOCK),)]
    with on_device(logits.device):
        if rows.kept_ids is None:
            dense(**shared, **_dense_arguments(rows))
            return
        # `out` may be the logits, so the kept columns are read before the dense pass writes.
        kept = {
            "staged": torch.empty_like(rows.kept_ids, dtype=torch.float32),
            "KEPT_BLOCK": KEPT_BLOCK,
        }
        kept_gradient_kernel[(tokens,)](**shared, **kept, SCATTER=False)
        dense(**shared, **_dense_arguments(rows))
        kept_gradient_kernel[(tokens,)](**shared, **kept, SCATTER=True)


def _shared_arguments(logits: Tensor, rows: Rows, entropy: bool) -> dict[str, Any]:
    return {
        "logits": logits,
        "logits_stride": logits.stride(0),
        "tokens": logits.shape[0],
        "columns": logits.shape[1],
        "first_id": rows.first_id,
        "targets": rows.targets,
        "scales": rows.scale,
        "limits": rows.limits,
        "cap": float(rows.cap) or None,
        "kept_ids": rows.kept_ids,
        "kept_offsets": rows.kept_offsets,
        "ENTROPY": entropy,
    }


def _dense_arguments(rows: Rows) -> dict[str, Any]:
    return {
        "mask": None if rows.mask is None else rows.mask.view(torch.uint8),
        "mask_stride": 0 if rows.mask is None else rows.mask.stride(0),
        "BLOCK": BLOCK,
        "num_warps": WARPS,
    }


@triton.jit
def _accumulate(
    top: tl.tensor, masses: tl.tensor, moments: tl.tensor, x: tl.tensor, scale: tl.tensor
) -> tuple:
    """Adds a block to the row's maximum, and to each lane's sums of e and of e * d."""
    new_top = tl.maximum(top, tl.max(x, 0))
    shift = shifted(top, new_top, scale)
    factor = tl.exp(shift)
    d = shifted(x, new_top, scale)
    e = tl.exp(d)
    return new_top, masses * factor + e, (moments + masses * shift) * factor + e * d


@triton.jit
def _pairwise_sum(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The order of `tl.sum` follows the register layout, which follows the inputs' alignment."""
    for level in tl.static_range(1, 16):
        if SIZE >> level:
            x = tl.sum(tl.reshape(x, [SIZE >> level, 2]), 1)
    return tl.sum(x, 0)


@row_kernel
def partials_kernel(
    logits: tl.tensor, logits_stride: tl.tensor, tokens: tl.tensor, columns: tl.tensor,
    first_id: tl.tensor, targets: tl.tensor, scales: tl.tensor, limits: tl.tensor, cap: tl.tensor,
    kept_ids: tl.tensor, kept_offsets: tl.tensor, per_row: tl.tensor, mask: tl.tensor,
    mask_stride: tl.tensor, ENTROPY: tl.constexpr, BLOCK: tl.constexpr, KEPT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One part of one row. A part has `columns` columns."""
    # In 64 bits, as tokens times vocabulary can pass 2^31.
    row = tl.program_id(0).to(tl.int64)
    skipped = tl.program_id(1) * columns
    logits += row * logits_stride + skipped
    per_row += tl.program_id(1).to(tl.int64) * 6 * tokens
    first_id += skipped
    real = tl.minimum(columns, (tl.load(limits + row) - first_id).to(tl.int32))
    target = (tl.load(targets + row) - first_id).to(tl.int32)
    scale = tl.load(scales + row)
    top = tl.full([], _LOWEST, tl.float32)
    kept_top = top
    masses = tl.zeros([BLOCK], tl.float32)
    moments = masses
    kept_masses = masses

    stop = real
    if mask is None:
        stop = tl.where(reads_whole_row(mask, kept_ids, kept_offsets, row, ENTROPY), real, 0)
    for start in range(0, stop, BLOCK):
        column = start + tl.arange(0, BLOCK)
        # Loads are only vectorised under a bound that is known to be aligned, as `real` is not.
        inside = column < columns
        x = tl.where(column < real, read_logits(logits + column, inside, cap), float("-inf"))
        if ENTROPY or mask is None:
            top, masses, moments = _accumulate(top, masses, moments, x, scale)
        if mask is not None:
            kept = tl.load(mask + row * mask_stride + skipped + column, inside, 0) != 0
            x = tl.where(kept | (column == target), x, float("-inf"))
            kept_top, kept_masses, _ = _accumulate(kept_top, kept_masses, kept_masses, x, scale)

    if kept_ids is None:
        kept_mass = _pairwise_sum(kept_masses, BLOCK)
    else:
        # Counted from the first id in these columns, so that lanes do not depend on other shards.
        low, high = kept_range(kept_ids, kept_offsets, row, first_id, real)
        lanes = tl.zeros([KEPT_BLOCK], tl.float32)
        for first in range(low, high, KEPT_BLOCK):
            index = first + tl.arange(0, KEPT_BLOCK)
            ids = tl.load(kept_ids + index, index < high, 0)
            values = read_logits(logits + (ids - first_id), index < high, cap)
            kept_top, lanes, _ = _accumulate(kept_top, lanes, lanes, values, scale)
        kept_mass = _pairwise_sum(lanes, KEPT_BLOCK)

    has_target = (target >= 0) & (target < real)
    at_target = tl.where(has_target, read_logits(logits + target, has_target, cap), 0.0)
    tl.store(per_row + row, top)
    tl.store(per_row + row + tokens, _pairwise_sum(masses, BLOCK))
    tl.store(per_row + row + 2 * tokens, _pairwise_sum(moments, BLOCK) if ENTROPY else 0.0)
    tl.store(per_row + row + 3 * tokens, kept_top)
    tl.store(per_row + row + 4 * tokens, kept_mass)
    tl.store(per_row + row + 5 * tokens, at_target)
