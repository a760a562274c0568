"""The forward pass's sums over one part of the keys, and how the parts are joined.

One program may take all parts of its queries, or several may share them out. Both run these
functions, and join the parts in order, so they give the same bits.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from .._runtime.triton_math import fold
from .tiles import (
    LOG2_E,
    PART,
    key_range,
    key_rows_at,
    load,
    load_sinks,
    own_queries,
    store,
    visible_scores,
    weights_below,
)


@triton.jit
def own_walk(
    blocks, table, q, k, q_token, q_head, k_token, k_head, heads, members, together, before, after,
    DIM: tl.constexpr, WIDTH: tl.constexpr, OWN: tl.constexpr,
):  # fmt: skip
    """How a forward program starts. Its `walk` has its queries, and all that leads to their keys.

    With that come its group of heads, its rows, and the range of depths that they see.
    """
    block, group, rows_m, heads_m, depths_m, held_m = own_queries(
        blocks, heads, members, together, OWN
    )
    path, first, stop = key_range(block, table, before, after)
    q_md = load(q, rows_m * q_token + heads_m * q_head, held_m, DIM, WIDTH)
    walk = q_md, k + group * k_head, k_token, block, depths_m, before, after, path, first, stop
    return walk, group, rows_m, heads_m, held_m, first, stop


@triton.jit
def _scores_at(step, walk, key_rows, PAGE: tl.constexpr, DIM: tl.constexpr, STEP: tl.constexpr):
    q_md, k, k_token, block, depths_m, before, after, path, first, stop = walk
    rows_n, held_n = key_rows_at(step + tl.arange(0, STEP), path, first, stop, key_rows, PAGE)
    k_nd = load(k, rows_n * k_token, held_n, DIM, q_md.shape[1])
    return visible_scores(q_md, k_nd, block, depths_m, step, stop, before, after), rows_n, held_n


@triton.jit
def steps_of(part, first, stop, STEP: tl.constexpr):
    """Steps start at multiples of STEP, so they fall at the same depths in any batch."""
    return tl.maximum(part * PART, first // STEP * STEP), tl.minimum(part * PART + PART, stop)


@triton.jit
def raised_peak(
    peak_m, start, end, walk, key_rows, PAGE: tl.constexpr, DIM: tl.constexpr, STEP: tl.constexpr
):
    """float32 finds the largest score first."""
    for step in range(start, end, STEP):
        s_mn, _, _ = _scores_at(step, walk, key_rows, PAGE, DIM, STEP)
        peak_m = tl.maximum(peak_m, tl.max(s_mn, 1))
    return peak_m


@triton.jit
def sink_scores(sinks, offsets_m, held_m, scale):
    """On the scale of float32's scores."""
    return tl.div_rn(load_sinks(sinks, offsets_m, held_m), scale)


@triton.jit
def sums_float32(
    peak_m, start, end, walk, key_rows, v, v_token, scale, PAGE: tl.constexpr, DIM: tl.constexpr,
    V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Each lane's sum of weights, and the weighted values, as chains of fused multiply-adds."""
    totals_mn = tl.zeros([peak_m.shape[0], STEP], tl.float32)
    out_md = tl.zeros([peak_m.shape[0], V_WIDTH], tl.float32)
    for step in range(start, end, STEP):
        s_mn, rows_n, held_n = _scores_at(step, walk, key_rows, PAGE, DIM, STEP)
        v_nd = load(v, rows_n * v_token, held_n, V_DIM, V_WIDTH)
        p_mn = weights_below(s_mn, peak_m[:, None], scale)
        totals_mn += p_mn
        out_md = tl.dot(p_mn, v_nd, out_md, "ieee")
    return totals_mn, out_md


@triton.jit
def store_float32(
    out, stats, places_m, held_m, peak_m, totals_mn, out_md, sinks, sinks_m, scale,
    V_DIM: tl.constexpr,
):  # fmt: skip
    total_m = fold(totals_mn, totals_mn.shape[0], totals_mn.shape[1])
    if sinks is not None:
        total_m += weights_below(sink_scores(sinks, sinks_m, held_m, scale), peak_m, scale)
    share_m = tl.div_rn(1.0, tl.where(held_m, total_m, 1.0))
    store(out, places_m * V_DIM, held_m, out_md * share_m[:, None], V_DIM)
    if stats is not None:
        tl.store(stats + 2 * places_m, peak_m, held_m)
        tl.store(stats + 2 * places_m + 1, share_m, held_m)


@triton.jit
def first_sums(sinks, sinks_m, held_m, V_WIDTH: tl.constexpr):
    """Half precision's sums before any key: the peak, the weights' total, and weighted values."""
    peak_m = tl.full(held_m.shape, -float("inf"), tl.float32)
    total_m = tl.zeros(held_m.shape, tl.float32)
    if sinks is not None:  # as if it were a first key, whose value is zero
        peak_m = load_sinks(sinks, sinks_m, held_m) * LOG2_E
        total_m += 1.0
    return peak_m, total_m, tl.zeros([held_m.shape[0], V_WIDTH], tl.float32)


@triton.jit
def _shift(peak_m):
    """A row may have seen nothing yet, and -inf minus -inf is NaN."""
    return tl.where(peak_m == -float("inf"), 0.0, peak_m)


@triton.jit
def sums_half(
    held_m, start, end, walk, key_rows, v, v_token, scale, PAGE: tl.constexpr, DIM: tl.constexpr,
    V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """An online softmax, which starts afresh in each part."""
    peak_m, total_m, out_md = first_sums(None, None, held_m, V_WIDTH)
    for step in range(start, end, STEP):
        s_mn, rows_n, held_n = _scores_at(step, walk, key_rows, PAGE, DIM, STEP)
        v_nd = load(v, rows_n * v_token, held_n, V_DIM, V_WIDTH)
        s_mn *= scale * LOG2_E
        new_peak_m = tl.maximum(peak_m, tl.max(s_mn, 1))
        shift_m = _shift(new_peak_m)
        p_mn = tl.exp2(s_mn - shift_m[:, None])
        decay_m = tl.exp2(peak_m - shift_m)
        total_m = total_m * decay_m + tl.sum(p_mn, 1)
        out_md = tl.dot(p_mn.to(v_nd.dtype), v_nd, out_md * decay_m[:, None], "ieee")
        peak_m = new_peak_m
    return peak_m, total_m, out_md


@triton.jit
def joined(peak_m, total_m, out_md, part_peak_m, part_total_m, part_md):
    """A part that a row cannot see leaves its sums as they are."""
    new_peak_m = tl.maximum(peak_m, part_peak_m)
    decay_m = tl.exp2(peak_m - _shift(new_peak_m))
    part_decay_m = tl.exp2(part_peak_m - _shift(new_peak_m))
    total_m = total_m * decay_m + part_total_m * part_decay_m
    return new_peak_m, total_m, out_md * decay_m[:, None] + part_md * part_decay_m[:, None]


@triton.jit
def store_half(out, stats, places_m, held_m, peak_m, total_m, out_md, V_DIM: tl.constexpr):
    total_m = tl.where(held_m, total_m, 1.0)
    store(out, places_m * V_DIM, held_m, out_md / total_m[:, None], V_DIM)
    if stats is not None:
        # The denominator is folded into the peak, which spares the backward pass a product.
        tl.store(stats + 2 * places_m, peak_m + tl.log2(total_m), held_m)
        tl.store(stats + 2 * places_m + 1, 1.0, held_m)
