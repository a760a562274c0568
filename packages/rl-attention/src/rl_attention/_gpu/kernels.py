"""The forward kernels, for training, prefill and decoding alike, and the backward ones."""
# Triton reads annotations as types of its own, so only constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from .._runtime.triton_math import fold
from . import parts
from .tiles import (
    LANES,
    LOG2_E,
    PART,
    key_range,
    key_rows_at,
    load,
    load_sinks,
    load_stats,
    own_queries,
    softmax_and_grads,
    store,
    visible_scores,
    weights_below,
)

# A new binary for each of these would bring no speed, and could order a sum differently.
_UNSPECIALIZED = ["heads", "members", "together", "before", "after"]


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def forward_float32(
    blocks, table, key_rows, q, k, v, sinks, out, stats,
    q_token, q_head, k_token, k_head, v_token, v_head, sinks_token, sinks_head,
    heads, members, together, before, after, scale,
    PAGE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """In the CPU's order. Without tensor cores, a product is a chain of fused multiply-adds."""
    tl.static_assert(STEP == LANES)
    walk, group, rows_m, heads_m, held_m, first, stop = parts.own_walk(
        blocks, table, q, k, q_token, q_head, k_token, k_head,
        heads, members, together, before, after, DIM, WIDTH, OWN,
    )  # fmt: skip
    sinks_m = rows_m * sinks_token + heads_m * sinks_head

    peak_m = tl.full([OWN], -float("inf"), tl.float32)
    peak_m = parts.raised_peak(peak_m, first // STEP * STEP, stop, walk, key_rows, PAGE, DIM, STEP)
    if sinks is not None:
        peak_m = tl.maximum(peak_m, parts.sink_scores(sinks, sinks_m, held_m, scale))
    peak_m = tl.where(held_m, peak_m, 0.0)

    totals_mn = tl.zeros([OWN, STEP], tl.float32)
    out_md = tl.zeros([OWN, V_WIDTH], tl.float32)
    for part in range(first // PART, tl.cdiv(stop, PART)):
        start, end = parts.steps_of(part, first, stop, STEP)
        part_totals_mn, part_md = parts.sums_float32(
            peak_m, start, end, walk, key_rows, v + group * v_head, v_token, scale,
            PAGE, DIM, V_DIM, V_WIDTH, STEP,
        )  # fmt: skip
        totals_mn += part_totals_mn
        out_md += part_md
    places_m = rows_m * heads + heads_m
    parts.store_float32(
        out, stats, places_m, held_m, peak_m, totals_mn, out_md, sinks, sinks_m, scale, V_DIM
    )


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def forward(
    blocks, table, key_rows, q, k, v, sinks, out, stats,
    q_token, q_head, k_token, k_head, v_token, v_head, sinks_token, sinks_head,
    heads, members, together, before, after, scale,
    PAGE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    walk, group, rows_m, heads_m, held_m, first, stop = parts.own_walk(
        blocks, table, q, k, q_token, q_head, k_token, k_head,
        heads, members, together, before, after, DIM, WIDTH, OWN,
    )  # fmt: skip

    sinks_m = rows_m * sinks_token + heads_m * sinks_head
    peak_m, total_m, out_md = parts.first_sums(sinks, sinks_m, held_m, V_WIDTH)
    for part in range(first // PART, tl.cdiv(stop, PART)):
        start, end = parts.steps_of(part, first, stop, STEP)
        part_peak_m, part_total_m, part_md = parts.sums_half(
            held_m, start, end, walk, key_rows, v + group * v_head, v_token, scale,
            PAGE, DIM, V_DIM, V_WIDTH, STEP,
        )  # fmt: skip
        peak_m, total_m, out_md = parts.joined(
            peak_m, total_m, out_md, part_peak_m, part_total_m, part_md
        )
    parts.store_half(out, stats, rows_m * heads + heads_m, held_m, peak_m, total_m, out_md, V_DIM)


@triton.jit(do_not_specialize=["heads", "tokens"])
def row_dots(
    out, d_out, sinks, stats, delta, d_sinks,
    out_token, out_head, d_out_token, d_out_head, sinks_token, sinks_head,
    heads, tokens, scale,
    DIM: tl.constexpr, WIDTH: tl.constexpr, OWN: tl.constexpr,
):  # fmt: skip
    """The term that softmax's gradient subtracts from each query's row, and any sink's gradient."""
    program = tl.program_id(0).to(tl.int64)
    head = program % heads
    rows_m = program // heads * OWN + tl.arange(0, OWN)
    held_m = rows_m < tokens
    sums_md = tl.zeros([OWN, LANES], tl.float32)
    for at in tl.static_range(0, DIM, LANES):
        out_md = load(out + head * out_head + at, rows_m * out_token, held_m, DIM - at, LANES)
        do_md = load(d_out + head * d_out_head + at, rows_m * d_out_token, held_m, DIM - at, LANES)
        sums_md = tl.fma(out_md.to(tl.float32), do_md.to(tl.float32), sums_md)
    places_m = rows_m * heads + head
    delta_m = fold(sums_md, OWN, LANES)
    tl.store(delta + places_m, delta_m, held_m)
    if sinks is not None:
        sink_m = load_sinks(sinks, rows_m * sinks_token + head * sinks_head, held_m)
        peak_m, share_m = load_stats(stats, places_m, held_m)
        if out.dtype.element_ty == tl.float32:
            p_m = weights_below(tl.div_rn(sink_m, scale), peak_m, scale) * share_m
        else:
            p_m = tl.exp2(sink_m * LOG2_E - peak_m)
        tl.store(d_sinks + places_m, p_m * delta_m * -1.0, held_m)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def query_grads(
    blocks, table, key_rows, q, k, v, d_out, stats, delta, dq,
    q_token, q_head, k_token, k_head, v_token, v_head, d_out_token, d_out_head,
    heads, members, together, before, after, scale,
    PAGE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    block, group, rows_m, heads_m, depths_m, held_m = own_queries(
        blocks, heads, members, together, OWN
    )
    path, first, stop = key_range(block, table, before, after)
    q_md = load(q, rows_m * q_token + heads_m * q_head, held_m, DIM, WIDTH)
    do_md = load(d_out, rows_m * d_out_token + heads_m * d_out_head, held_m, V_DIM, V_WIDTH)
    places_m = rows_m * heads + heads_m
    AS_CPU: tl.constexpr = q.dtype.element_ty == tl.float32
    peak_m, share_m = load_stats(stats, places_m, held_m)
    delta_m = tl.load(delta + places_m, held_m, 0.0)

    dq_md = tl.zeros([OWN, WIDTH], tl.float32)
    for step in range(first // STEP * STEP, stop, STEP):
        rows_n, held_n = key_rows_at(step + tl.arange(0, STEP), path, first, stop, key_rows, PAGE)
        k_nd = load(k + group * k_head, rows_n * k_token, held_n, DIM, WIDTH)
        v_nd = load(v + group * v_head, rows_n * v_token, held_n, V_DIM, V_WIDTH)
        s_mn = visible_scores(q_md, k_nd, block, depths_m, step, stop, before, after)
        dp_mn = tl.dot(do_md, tl.trans(v_nd), input_precision="ieee")
        _, ds_mn = softmax_and_grads(
            s_mn, dp_mn, peak_m[:, None], share_m[:, None], delta_m[:, None], scale, AS_CPU
        )
        dq_md = tl.dot(ds_mn.to(k_nd.dtype), k_nd, dq_md, "ieee")

    store(dq, places_m * DIM, held_m, dq_md if AS_CPU else dq_md * scale, DIM)


@triton.jit(do_not_specialize=["heads", "before", "after", "tokens"])
def key_grads(
    blocks, steps, facts, q, k, v, d_out, stats, delta, dk, dv,
    q_token, q_head, k_token, k_head, v_token, v_head, d_out_token, d_out_head,
    heads, before, after, scale, tokens, MEMBERS: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`blocks`, `steps` and `facts` are the three tables of a `KeyBlocks`.

    A group's number of heads is a constant, since the loop divides each row's index by it.
    """
    groups = heads // MEMBERS
    block = blocks + tl.program_id(0) // groups * 6
    group = (tl.program_id(0) % groups).to(tl.int64)
    query_rows = facts
    depths = facts + tokens
    ends = facts + 2 * tokens
    indices_n = tl.load(block) + tl.arange(0, OWN)
    held_n = tl.arange(0, OWN) < tl.load(block + 1)
    rows_n = (tl.load(block + 2) + tl.arange(0, OWN)).to(tl.int64)
    tree_end = tl.load(block + 5)
    deepest_n = tl.load(depths + indices_n, held_n, 0) + before
    ends_n = tl.load(ends + indices_n, held_n, 0)
    k_nd = load(k + group * k_head, rows_n * k_token, held_n, DIM, WIDTH)
    v_nd = load(v + group * v_head, rows_n * v_token, held_n, V_DIM, V_WIDTH)

    dk_nd = tl.zeros([OWN, WIDTH], tl.float32)
    dv_nd = tl.zeros([OWN, V_WIDTH], tl.float32)
    AS_CPU: tl.constexpr = q.dtype.element_ty == tl.float32
    # One loop over steps and heads, since only an innermost loop's loads are pipelined.
    steps += tl.load(block + 3)
    for turn in range((tl.load(block + 4) - tl.load(block + 3)) * MEMBERS):
        # As on a CPU, the rows are the step's tokens in order, and within a token its heads.
        pairs_m = turn % MEMBERS * STEP + tl.arange(0, STEP)
        heads_m = group * MEMBERS + pairs_m % MEMBERS
        indices_m = tl.load(steps + turn // MEMBERS) + pairs_m // MEMBERS
        rows_m = tl.load(query_rows + indices_m, indices_m < tree_end, -1).to(tl.int64)
        held_m = rows_m >= 0
        depths_m = tl.load(depths + indices_m, held_m, 0)
        q_md = load(q, rows_m * q_token + heads_m * q_head, held_m, DIM, WIDTH)
        do_md = load(d_out, rows_m * d_out_token + heads_m * d_out_head, held_m, V_DIM, V_WIDTH)
        peak_m, share_m = load_stats(stats, rows_m * heads + heads_m, held_m)
        delta_m = tl.load(delta + rows_m * heads + heads_m, held_m, 0.0)
        # In depth-first order, a key's descendants are the tokens from it to its subtree's end.
        seen_nm = indices_m[None, :] >= indices_n[:, None] - after
        seen_nm &= indices_m[None, :] < ends_n[:, None]
        seen_nm &= depths_m[None, :] <= deepest_n[:, None]
        s_nm = tl.dot(k_nd, tl.trans(q_md), input_precision="ieee")
        s_nm = tl.where(seen_nm, s_nm, -float("inf"))
        dp_nm = tl.dot(v_nd, tl.trans(do_md), input_precision="ieee")
        p_nm, ds_nm = softmax_and_grads(
            s_nm, dp_nm, peak_m[None, :], share_m[None, :], delta_m[None, :], scale, AS_CPU
        )
        dv_nd = tl.dot(p_nm.to(do_md.dtype), do_md, dv_nd, "ieee")
        dk_nd = tl.dot(ds_nm.to(q_md.dtype), q_md, dk_nd, "ieee")

    store(dk, (rows_n * groups + group) * DIM, held_n, dk_nd if AS_CPU else dk_nd * scale, DIM)
    store(dv, (rows_n * groups + group) * V_DIM, held_n, dv_nd, V_DIM)
