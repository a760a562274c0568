"""The CUDA kernels for drawing. No size depends on a value, so nothing waits for the device."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import arguments
from .._common.arguments import KeptIds
from .._log_probs import softmax
from .._log_probs.cuda_blocks import exp, on_device, read_logits, shifted
from .._portable import cuda as formulas
from . import rules
from .rules import SamplingRows

BLOCK = 4096
WARPS = 8
_LOWEST = tl.constexpr(softmax.LOWEST)
_ALL_IDS = tl.constexpr(arguments.ALL_IDS)
_GOLDEN = tl.constexpr(rules.GOLDEN)
_MIX_32, _MIX_64 = tl.constexpr(rules.MIX_32), tl.constexpr(rules.MIX_64)
_MARGIN = tl.constexpr(2.0**-10)  # well above the error of `_rough_noise`
_INFINITY = tl.constexpr(float("inf"))


def truncate(logits: Tensor, rows: SamplingRows) -> tuple[Tensor, KeptIds]:
    tokens = len(logits)
    shared = _shared_arguments(logits, rows)
    floors = rows.scale.new_empty(tokens)
    counts = rows.limits.new_zeros(tokens + 1)
    # Room for every id, since reading the true count would wait for the device.
    ids = counts.new_empty(logits.numel())
    with on_device(logits.device):
        floors_kernel[(tokens,)](
            **shared, floors=floors, scales=rows.scale, top_ps=rows.top_p, top_ks=rows.top_k,
            greedy=rows.greedy, counts=counts,
        )  # fmt: skip
        offsets = counts.cumsum(0)
        kept_ids_kernel[(tokens,)](**shared, floors=floors, offsets=offsets, ids=ids)
    return floors, KeptIds(ids, offsets)


def choose(logits: Tensor, rows: SamplingRows, floors: Tensor | None) -> Tensor:
    tokens = len(logits)
    parts = triton.cdiv(logits.shape[1], BLOCK)
    best = logits.new_empty(parts, 2, tokens, dtype=torch.float64)
    with on_device(logits.device):
        choose_kernel[(tokens, parts)](
            **_shared_arguments(logits, rows), floors=floors, scales=rows.scale, seeds=rows.seeds,
            positions=rows.positions, greedy=rows.greedy, first_id=rows.first_id, best=best,
        )  # fmt: skip
    return best


def _shared_arguments(logits: Tensor, rows: SamplingRows) -> dict[str, Any]:
    return {
        "logits": logits,
        "logits_stride": logits.stride(0),
        "columns": logits.shape[1],
        "limits": rows.limits,
        "cap": float(rows.cap) or None,
        "BLOCK": BLOCK,
        "num_warps": WARPS,
        "enable_fp_fusion": False,
    }


@triton.jit
def _read(
    logits: tl.tensor, column: tl.tensor, columns: tl.tensor, limit: tl.tensor, cap: tl.tensor
) -> tl.tensor:
    return tl.where(column < limit, read_logits(logits + column, column < columns, cap), -_INFINITY)


@triton.jit
def _split(
    logits: tl.tensor, columns: tl.tensor, limit: tl.tensor, cap: tl.tensor, at: tl.tensor,
    top: tl.tensor, scale: tl.tensor, WEIGHTED: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple:  # fmt: skip
    """The weight of the logits from `at` up, the least of them, and the greatest of the rest.

    Weights are integers, which add up the same way in any order. NaN counts as +inf.
    """
    weights = tl.zeros([BLOCK], tl.int64)
    least, most = tl.full([BLOCK], _INFINITY, tl.float32), tl.full([BLOCK], -_INFINITY, tl.float32)
    for start in range(0, limit, BLOCK):
        x = _read(logits, start + tl.arange(0, BLOCK), columns, limit, cap)
        below = x < at
        weight = (exp(shifted(x, top, scale)) * 2.0**40).to(tl.int64) if WEIGHTED else 1
        weights += tl.where(below, 0, weight)
        least = tl.where(x >= at, tl.minimum(least, x), least)
        most = tl.where(below, tl.maximum(most, x), most)
    return tl.sum(weights, 0), tl.min(least, 0), tl.max(most, 0)


@triton.jit
def _search(
    logits: tl.tensor, columns: tl.tensor, limit: tl.tensor, cap: tl.tensor, low: tl.tensor,
    top: tl.tensor, scale: tl.tensor, need: tl.tensor, WEIGHTED: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest floor from `low` up that keeps a weight of `need`. Both ends stay on logits."""
    high = top
    while low < high:
        # Logits far below the rest, as a mask leaves them, go in one step and not in a hundred.
        middle = tl.maximum(0.5 * low + 0.5 * high, high - 64 - tl.abs(high))
        middle = tl.where(middle > low, middle, high)
        weight, least, most = _split(
            logits, columns, limit, cap, middle, top, scale, WEIGHTED, BLOCK
        )
        enough = weight.to(tl.float64) >= need
        low, high = tl.where(enough, least, low), tl.where(enough, high, most)
    return low


@triton.jit
def floors_kernel(
    logits: tl.tensor, logits_stride: tl.tensor, columns: tl.tensor, limits: tl.tensor,
    cap: tl.tensor, floors: tl.tensor, scales: tl.tensor, top_ps: tl.tensor, top_ks: tl.tensor,
    greedy: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    limit = tl.load(limits + row).to(tl.int32)
    scale = tl.load(scales + row)
    top_p, top_k = tl.load(top_ps + row), tl.load(top_ks + row)
    by_count = (top_k > 0) & (top_k < limit)
    floor = tl.full([], -_INFINITY, tl.float32)
    count = tl.full([], 1, tl.int64)
    if (by_count | (top_p < 1)) & (tl.load(greedy + row) == 0):
        spoiled, _, top = _split(logits, columns, limit, cap, _INFINITY, 0, 0, False, BLOCK)
        if (spoiled == 0) & (top > -_INFINITY):
            floor = _split(logits, columns, limit, cap, _LOWEST, 0, 0, False, BLOCK)[1]
            if by_count:
                need = top_k.to(tl.float64)
                floor = _search(logits, columns, limit, cap, floor, top, scale, need, False, BLOCK)
            if top_p < 1:
                total = _split(logits, columns, limit, cap, floor, top, scale, True, BLOCK)[0]
                need = top_p * total.to(tl.float64)
                floor = _search(logits, columns, limit, cap, floor, top, scale, need, True, BLOCK)
            count = _split(logits, columns, limit, cap, floor, 0, 0, False, BLOCK)[0]
    tl.store(floors + row, floor)
    tl.store(counts + row + 1, count)


@triton.jit
def kept_ids_kernel(
    logits: tl.tensor, logits_stride: tl.tensor, columns: tl.tensor, limits: tl.tensor,
    cap: tl.tensor, floors: tl.tensor, offsets: tl.tensor, ids: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    limit = tl.load(limits + row).to(tl.int32)
    floor = tl.load(floors + row)
    place = tl.load(offsets + row)
    if floor == -_INFINITY:
        tl.store(ids + place, _ALL_IDS)
    else:
        for start in range(0, limit, BLOCK):
            column = start + tl.arange(0, BLOCK)
            kept = _read(logits + row * logits_stride, column, columns, limit, cap) >= floor
            tl.store(ids + place + tl.cumsum(kept.to(tl.int32), 0) - 1, column, kept)
            place += tl.sum(kept.to(tl.int32), 0)


@triton.jit
def _mix(x: tl.tensor, STEPS: tl.constexpr, LAST_SHIFT: tl.constexpr) -> tl.tensor:
    x = (x ^ (x >> STEPS[0][0])) * STEPS[0][1]
    x = (x ^ (x >> STEPS[1][0])) * STEPS[1][1]
    return x ^ (x >> LAST_SHIFT)


@triton.jit
def _random_integers(ids: tl.tensor, seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    key = _mix(seed.to(tl.uint64) + _GOLDEN, _MIX_64, 31)
    key = _mix(key + position.to(tl.uint64) * _GOLDEN, _MIX_64, 31)
    mixed = _mix(ids.to(tl.uint32) + key.to(tl.uint32), _MIX_32, 16)
    return (_mix(mixed ^ (key >> 32).to(tl.uint32), _MIX_32, 16) >> 1).to(tl.int32)


@triton.jit
def _noise(n: tl.tensor) -> tl.tensor:
    """With the CPU's bits, in float64, which is too slow on most GPUs for every id."""
    return -formulas.log(-formulas.log1p((n.to(tl.float64) + 0.5) * -(2.0**-31)))


@triton.jit
def _rough_noise(n: tl.tensor) -> tl.tensor:
    v = (n.to(tl.float32) + 0.5) / 2.0**31
    rest = ((0x7FFFFFFF - n).to(tl.float32) + 0.5) / 2.0**31
    # -log(1 - v), as a series where float32 cannot hold 1 - v well enough.
    series = v * (1 + v * (1 / 2 + v * (1 / 3 + v * (1 / 4 + v * (1 / 5 + v / 6)))))
    return -tl.log(tl.where(v < 1 / 16, series, -tl.log(rest)))


@triton.jit(do_not_specialize=["first_id"])
def choose_kernel(
    logits: tl.tensor, logits_stride: tl.tensor, columns: tl.tensor, limits: tl.tensor,
    cap: tl.tensor, floors: tl.tensor, scales: tl.tensor, seeds: tl.tensor, positions: tl.tensor,
    greedy: tl.tensor, first_id: tl.tensor, best: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One block of one row."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.num_programs(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    limit = (tl.load(limits + row) - first_id).to(tl.int32)
    x = _read(logits + row * logits_stride, column, columns, limit, cap)
    n = _random_integers(first_id + column, tl.load(seeds + row), tl.load(positions + row))
    is_greedy = tl.load(greedy + row) != 0
    scaled = x.to(tl.float64) * tl.load(scales + row).to(tl.float64)
    kept = x > -_INFINITY  # and not NaN
    if floors is not None:
        kept &= x >= tl.load(floors + row)
    rough = scaled + tl.where(is_greedy, 0.0, _rough_noise(n)).to(tl.float64)
    rough = tl.where(kept, rough, -_INFINITY)
    # Nearly always one id alone is near the best, and only such ids get their true score.
    near = kept & (rough >= tl.max(rough, 0) - tl.where(is_greedy, 0.0, _MARGIN))
    score = tl.full([], -_INFINITY, tl.float64)
    chosen = tl.program_id(1) * BLOCK
    at = tl.min(tl.where(near, column, columns), 0)
    while at < columns:
        noise = tl.where(is_greedy, 0.0, _noise(tl.max(tl.where(column == at, n, 0), 0)))
        own = tl.max(tl.where(column == at, scaled, -_INFINITY), 0) + noise
        chosen = tl.where(own > score, at, chosen)  # a tie stays with the lower id
        score = tl.where(own > score, own, score)
        at = tl.min(tl.where(near & (column > at) & ~is_greedy, column, columns), 0)
    best += 2 * tl.program_id(1).to(tl.int64) * tokens + row
    tl.store(best, score)
    tl.store(best + tokens, (first_id + chosen).to(tl.float64))
