"""The forward pass for a few queries with many keys, whose parts go to different programs.

The grid's second axis counts workers, which take a block's parts in turn. So the grid need not
follow the sequences' lengths, which a CUDA graph cannot see. Each query and head has `room` slots
for its parts' sums, from the first part that its block sees.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from . import parts
from .tiles import LANES, PART, key_range, load, own_queries, store

_UNSPECIALIZED = ["heads", "members", "together", "before", "after", "room"]


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def split_peaks(
    blocks, table, key_rows, q, k, v, sinks, peaks,
    q_token, q_head, k_token, k_head, v_token, v_head, sinks_token, sinks_head,
    heads, members, together, before, after, scale,
    PAGE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """For float32: raises `peaks` to each row's largest score, which no order can change."""
    walk, _, rows_m, heads_m, held_m, first, stop = parts.own_walk(
        blocks, table, q, k, q_token, q_head, k_token, k_head,
        heads, members, together, before, after, DIM, WIDTH, OWN,
    )  # fmt: skip
    peak_m = tl.full([OWN], -float("inf"), tl.float32)
    if sinks is not None:
        sinks_m = rows_m * sinks_token + heads_m * sinks_head
        peak_m = tl.maximum(peak_m, parts.sink_scores(sinks, sinks_m, held_m, scale))
    for part in range(first // PART + tl.program_id(1), tl.cdiv(stop, PART), tl.num_programs(1)):
        start, end = parts.steps_of(part, first, stop, STEP)
        peak_m = parts.raised_peak(peak_m, start, end, walk, key_rows, PAGE, DIM, STEP)
    tl.atomic_max(peaks + rows_m * heads + heads_m, peak_m, held_m)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def split_sums(
    blocks, table, key_rows, q, k, v, peaks, totals, outs, room,
    q_token, q_head, k_token, k_head, v_token, v_head,
    heads, members, together, before, after, scale,
    PAGE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """float32 reads a peak for each row. Half precision writes one for each slot."""
    walk, group, rows_m, heads_m, held_m, first, stop = parts.own_walk(
        blocks, table, q, k, q_token, q_head, k_token, k_head,
        heads, members, together, before, after, DIM, WIDTH, OWN,
    )  # fmt: skip
    v += group * v_head
    places_m = rows_m * heads + heads_m
    own_first = first // PART + tl.program_id(1)
    # What the compiler would compute ahead of this loop would spill, and it has few turns.
    for part in tl.range(own_first, tl.cdiv(stop, PART), tl.num_programs(1), disable_licm=True):
        start, end = parts.steps_of(part, first, stop, STEP)
        slots_m = places_m * room + (part - first // PART)
        if q.dtype.element_ty == tl.float32:
            peak_m = tl.load(peaks + places_m, held_m, 0.0)
            totals_mn, part_md = parts.sums_float32(
                peak_m, start, end, walk, key_rows, v, v_token, scale,
                PAGE, DIM, V_DIM, V_WIDTH, STEP,
            )  # fmt: skip
            store(totals, slots_m * LANES, held_m, totals_mn, LANES)
        else:
            peak_m, total_m, part_md = parts.sums_half(
                held_m, start, end, walk, key_rows, v, v_token, scale,
                PAGE, DIM, V_DIM, V_WIDTH, STEP,
            )  # fmt: skip
            tl.store(peaks + slots_m, peak_m, held_m)
            tl.store(totals + slots_m, total_m, held_m)
        store(outs, slots_m * V_DIM, held_m, part_md, V_DIM)


@triton.jit(do_not_specialize=["heads", "before", "after", "room"])
def join_parts(
    blocks, table, sinks, peaks, totals, outs, room, out, sinks_token, sinks_head,
    heads, before, after, scale, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, OWN: tl.constexpr,
):  # fmt: skip
    """A program takes one head of a block's queries."""
    STAGES: tl.constexpr = 4 if OWN * V_WIDTH <= 4096 else 1  # as shared memory allows
    block, _, rows_m, heads_m, _, held_m = own_queries(blocks, heads, 1, 1, OWN)
    _, first, stop = key_range(block, table, before, after)
    places_m = rows_m * heads + heads_m
    sinks_m = rows_m * sinks_token + heads_m * sinks_head
    count = tl.cdiv(stop, PART) - first // PART
    if out.dtype.element_ty == tl.float32:
        totals_mn = tl.zeros([OWN, LANES], tl.float32)
        out_md = tl.zeros([OWN, V_WIDTH], tl.float32)
        for slot in range(count):
            slots_m = places_m * room + slot
            totals_mn += load(totals, slots_m * LANES, held_m, LANES, LANES)
            out_md += load(outs, slots_m * V_DIM, held_m, V_DIM, V_WIDTH)
        peak_m = tl.load(peaks + places_m, held_m, 0.0)
        parts.store_float32(
            out, None, places_m, held_m, peak_m, totals_mn, out_md, sinks, sinks_m, scale, V_DIM
        )
    else:
        peak_m, total_m, out_md = parts.first_sums(sinks, sinks_m, held_m, V_WIDTH)
        # Without products a loop's loads are not fetched ahead unless it asks.
        for slot in tl.range(count, num_stages=STAGES):
            slots_m = places_m * room + slot
            peak_m, total_m, out_md = parts.joined(
                peak_m, total_m, out_md,
                tl.load(peaks + slots_m, held_m, 0.0), tl.load(totals + slots_m, held_m, 0.0),
                load(outs, slots_m * V_DIM, held_m, V_DIM, V_WIDTH),
            )  # fmt: skip
        parts.store_half(out, None, places_m, held_m, peak_m, total_m, out_md, V_DIM)
