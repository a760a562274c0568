"""Launches the CUDA kernels, and holds that of the forward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.rows import Rows
from .._portable import cuda as formulas
from .._runtime.triton_math import fold
from . import softmax
from .cuda_blocks import (
    exp,
    kept_range,
    on_device,
    read_logits,
    reads_whole_row,
    row_kernel,
    shifted,
)
from .cuda_gradient import gradient_kernel, kept_gradient_kernel

BLOCK = 4096
KEPT_BLOCK = 256
WARPS = 8
# The forward kernel sums as the CPU's does: a block is 32 steps of 32 lanes, which are one warp.
_LANES = tl.constexpr(32)
_SUM_BLOCK = tl.constexpr(1024)
_LOWEST = tl.constexpr(softmax.LOWEST)


def partials(logits: Tensor, rows: Rows, entropy: bool, parts: int = 1) -> Tensor:
    out = logits.new_empty(parts, softmax.PARTIALS, len(logits), dtype=torch.float32)
    with on_device(logits.device):
        partials_kernel[(len(logits), parts)](
            per_row=out,
            **_shared_arguments(logits, rows, entropy) | {"columns": logits.shape[1] // parts},
            **_mask_arguments(rows),
            num_warps=1,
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
            dense(**shared, **_mask_arguments(rows), BLOCK=BLOCK, num_warps=WARPS)
            return
        # `out` may be the logits, so the kept columns are read before the dense pass writes.
        kept = {
            "staged": torch.empty_like(rows.kept_ids, dtype=torch.float32),
            "KEPT_BLOCK": KEPT_BLOCK,
        }
        kept_gradient_kernel[(tokens,)](**shared, **kept, SCATTER=False)
        dense(**shared, **_mask_arguments(rows), BLOCK=BLOCK, num_warps=WARPS)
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
        "enable_fp_fusion": False,
    }


def _mask_arguments(rows: Rows) -> dict[str, Any]:
    return {
        "mask": None if rows.mask is None else rows.mask.view(torch.uint8),
        "mask_stride": 0 if rows.mask is None else rows.mask.stride(0),
    }


@triton.jit
def _halves(x: tl.tensor, STEPS: tl.constexpr) -> tuple:
    return tl.split(tl.permute(tl.reshape(x, [_LANES, 2, STEPS // 2]), [0, 2, 1]))


@triton.jit
def _chains(
    masses: tl.tensor, moments: tl.tensor, e: tl.tensor, d: tl.tensor, STEPS: tl.constexpr
) -> tuple:
    """Adds the columns of `e`, and of `e * d`, one after another. Triton cannot index a column."""
    if STEPS == 1:
        masses += e
        moments = tl.fma(e, d, moments)
    else:
        first_e, later_e = _halves(e, STEPS)
        first_d, later_d = _halves(d, STEPS)
        masses, moments = _chains(masses, moments, first_e, first_d, STEPS // 2)
        masses, moments = _chains(masses, moments, later_e, later_d, STEPS // 2)
    return masses, moments


@triton.jit
def _accumulate(
    top: tl.tensor, mass: tl.tensor, moment: tl.tensor, x: tl.tensor, scale: tl.tensor
) -> tuple:
    """Adds a block to the row's maximum, and to its float64 sums of e and of e * d."""
    block_top = tl.max(x)
    if block_top > top:
        shift = (top.to(tl.float64) - block_top.to(tl.float64)) * scale.to(tl.float64)
        factor = formulas.exp(shift)
        moment = (moment + mass * shift) * factor
        mass *= factor
        top = block_top
    d = shifted(x, top, scale)
    zeros = tl.zeros([_LANES, 1], tl.float32)
    masses, moments = _chains(zeros, zeros, exp(d), d, _SUM_BLOCK // _LANES)
    mass += tl.sum(fold(masses.to(tl.float64), 1, _LANES))
    return top, mass, moment + tl.sum(fold(moments.to(tl.float64), 1, _LANES))


@row_kernel
def partials_kernel(
    logits: tl.tensor, logits_stride: tl.tensor, tokens: tl.tensor, columns: tl.tensor,
    first_id: tl.tensor, targets: tl.tensor, scales: tl.tensor, limits: tl.tensor, cap: tl.tensor,
    kept_ids: tl.tensor, kept_offsets: tl.tensor, per_row: tl.tensor, mask: tl.tensor,
    mask_stride: tl.tensor, ENTROPY: tl.constexpr,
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
    mass = tl.full([], 0, tl.float64)
    moment = mass
    kept_mass = mass
    places = tl.arange(0, _LANES)[:, None] + tl.arange(0, _SUM_BLOCK // _LANES)[None, :] * _LANES

    stop = real
    if mask is None:
        stop = tl.where(reads_whole_row(mask, kept_ids, kept_offsets, row, ENTROPY), real, 0)
    for start in range(0, stop, _SUM_BLOCK):
        column = start + places
        # Loads are only vectorised under a bound that is known to be aligned, as `real` is not.
        inside = column < columns
        x = tl.where(column < real, read_logits(logits + column, inside, cap), float("-inf"))
        if ENTROPY or mask is None:
            top, mass, moment = _accumulate(top, mass, moment, x, scale)
        if mask is not None:
            kept = tl.load(mask + row * mask_stride + skipped + column, inside, 0) != 0
            x = tl.where(kept | (column == target), x, float("-inf"))
            kept_top, kept_mass, _ = _accumulate(kept_top, kept_mass, kept_mass, x, scale)

    if kept_ids is not None:
        # Counted from the first id in these columns, so that lanes do not depend on other shards.
        low, high = kept_range(kept_ids, kept_offsets, row, first_id, real)
        for first in range(low, high, _SUM_BLOCK):
            index = first + places
            ids = tl.load(kept_ids + index, index < high, 0)
            values = read_logits(logits + (ids - first_id), index < high, cap)
            kept_top, kept_mass, _ = _accumulate(kept_top, kept_mass, kept_mass, values, scale)

    has_target = (target >= 0) & (target < real)
    at_target = tl.where(has_target, read_logits(logits + target, has_target, cap), 0.0)
    tl.store(per_row + row, top)
    tl.store(per_row + row + tokens, mass.to(tl.float32))
    tl.store(per_row + row + 2 * tokens, moment.to(tl.float32) if ENTROPY else 0.0)
    tl.store(per_row + row + 3 * tokens, kept_top)
    tl.store(per_row + row + 4 * tokens, kept_mass.to(tl.float32))
    tl.store(per_row + row + 5 * tokens, at_target)
