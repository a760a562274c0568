"""Triton kernels over strided `[tokens, heads, head_dim]` views.

A program owns one block of rows and walks over the blocks of the other side. Blocks sit at fixed
positions of their sample, and there are no atomics, so no sum's order depends on the layout.
Suffixes give shapes: m queries, n keys, d the head dimension. Scores are in base 2 throughout.
"""
# Triton reads annotations as types of its own, so only constants have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)
# The interpreter multiplies bfloat16 wrongly.
_WIDEN = tl.constexpr(INTERPRETED)
_LOG2_E = tl.constexpr(1.4426950408889634)
# A new binary for each of these would bring no speed, and could order a sum differently.
_UNSPECIALIZED = ["heads", "group_size", "before", "after"]


@triton.jit
def _read_job(jobs, heads):
    """This program's head, its block's first position, and two runs: its own and the other side's.

    A run is its start, its stop, and the row that position 0 would have.
    """
    job = jobs + tl.program_id(0) // heads * 7
    return (
        (tl.program_id(0) % heads).to(tl.int64),
        tl.load(job),
        tl.load(job + 1),
        tl.load(job + 2),
        tl.load(job + 3).to(tl.int64),
        tl.load(job + 4),
        tl.load(job + 5),
        tl.load(job + 6).to(tl.int64),
    )


@triton.jit
def _locate(head, stride, rows, held, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    columns = tl.arange(0, BLOCK_D)[None, :]
    inside = held[:, None]
    if HEAD_DIM < BLOCK_D:
        inside = inside & (columns < HEAD_DIM)
    return head + rows[:, None] * stride + columns, inside


@triton.jit
def _load(head, stride, rows, held, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    pointers, inside = _locate(head, stride, rows, held, HEAD_DIM, BLOCK_D)
    block = tl.load(pointers, inside, 0.0)
    if _WIDEN:
        block = block.to(tl.float32)
    return block


@triton.jit
def _store(head, stride, rows, held, block, HEAD_DIM: tl.constexpr, ADD: tl.constexpr):
    pointers, inside = _locate(head, stride, rows, held, HEAD_DIM, block.shape[1])
    if ADD:
        block += tl.load(pointers, inside, 0.0)
    tl.store(pointers, block.to(head.dtype.element_ty), inside)


@triton.jit
def _scores(own, other, first, other_first, start, stop, before, after, scale):
    """Scaled products of two blocks, with -inf where the other row is out of reach or not held."""
    scores = tl.dot(own, tl.trans(other), input_precision="ieee") * (scale * _LOG2_E)
    earliest = tl.maximum(start, first + own.shape[0] - 1 - before)
    latest = tl.minimum(stop - 1, first + after)
    if (other_first < earliest) | (other_first + other.shape[0] - 1 > latest):
        places = (first + tl.arange(0, own.shape[0]))[:, None]
        others = (other_first + tl.arange(0, other.shape[0]))[None, :]
        visible = (others >= tl.maximum(start, places - before)) & (
            others <= tl.minimum(stop - 1, places + after)
        )
        scores = tl.where(visible, scores, -float("inf"))
    return scores


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def forward(
    jobs, q, k, v, out, lse,
    q_token, q_head, k_token, k_head, v_token, v_head,
    heads, group_size, before, after, scale,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, first, q_start, q_stop, q_base, k_start, k_stop, k_base = _read_job(jobs, heads)
    k += head // group_size * k_head
    v += head // group_size * v_head
    places_m = first + tl.arange(0, OWN)
    rows_m, held_m = q_base + places_m, (places_m >= q_start) & (places_m < q_stop)
    q_md = _load(q + head * q_head, q_token, rows_m, held_m, HEAD_DIM, BLOCK_D)

    peak_m = tl.full([OWN], -float("inf"), tl.float32)
    total_m = tl.zeros([OWN], tl.float32)
    out_md = tl.zeros([OWN, BLOCK_D], tl.float32)
    begin = tl.maximum(k_start, first - before) // STEP * STEP
    for step in range(begin, tl.minimum(k_stop, first + OWN + after), STEP):
        places_n = step + tl.arange(0, STEP)
        rows_n, held_n = k_base + places_n, (places_n >= k_start) & (places_n < k_stop)
        k_nd = _load(k, k_token, rows_n, held_n, HEAD_DIM, BLOCK_D)
        v_nd = _load(v, v_token, rows_n, held_n, HEAD_DIM, BLOCK_D)
        s_mn = _scores(q_md, k_nd, first, step, k_start, k_stop, before, after, scale)
        new_peak_m = tl.maximum(peak_m, tl.max(s_mn, 1))
        # A row may have seen nothing yet, and -inf minus -inf is NaN.
        shift_m = tl.where(new_peak_m == -float("inf"), 0.0, new_peak_m)
        p_mn = tl.exp2(s_mn - shift_m[:, None])
        decay_m = tl.exp2(peak_m - shift_m)
        total_m = total_m * decay_m + tl.sum(p_mn, 1)
        out_md = tl.dot(p_mn.to(v_nd.dtype), v_nd, out_md * decay_m[:, None], "ieee")
        peak_m = new_peak_m

    total_m = tl.where(held_m, total_m, 1.0)
    out_md /= total_m[:, None]
    _store(out + head * HEAD_DIM, heads * HEAD_DIM, rows_m, held_m, out_md, HEAD_DIM, False)
    tl.store(lse + rows_m * heads + head, peak_m + tl.log2(total_m), held_m)


@triton.jit(do_not_specialize=["heads", "tokens"])
def row_dots(
    out, d_out, delta,
    out_token, out_head, d_out_token, d_out_head,
    heads, tokens,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr,
):  # fmt: skip
    """The term that softmax's gradient subtracts from each query's row."""
    program = tl.program_id(0).to(tl.int64)
    head, rows_m = program % heads, program // heads * OWN + tl.arange(0, OWN)
    held_m = rows_m < tokens
    out_md = _load(out + head * out_head, out_token, rows_m, held_m, HEAD_DIM, BLOCK_D)
    do_md = _load(d_out + head * d_out_head, d_out_token, rows_m, held_m, HEAD_DIM, BLOCK_D)
    delta_m = tl.sum(out_md.to(tl.float32) * do_md.to(tl.float32), 1)
    tl.store(delta + rows_m * heads + head, delta_m, held_m)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def query_grads(
    jobs, q, k, v, d_out, lse, delta, dq,
    q_token, q_head, k_token, k_head, v_token, v_head, d_out_token, d_out_head,
    heads, group_size, before, after, scale,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, first, q_start, q_stop, q_base, k_start, k_stop, k_base = _read_job(jobs, heads)
    k += head // group_size * k_head
    v += head // group_size * v_head
    places_m = first + tl.arange(0, OWN)
    rows_m, held_m = q_base + places_m, (places_m >= q_start) & (places_m < q_stop)
    q_md = _load(q + head * q_head, q_token, rows_m, held_m, HEAD_DIM, BLOCK_D)
    do_md = _load(d_out + head * d_out_head, d_out_token, rows_m, held_m, HEAD_DIM, BLOCK_D)
    lse_m = tl.load(lse + rows_m * heads + head, held_m, 0.0)
    delta_m = tl.load(delta + rows_m * heads + head, held_m, 0.0)

    dq_md = tl.zeros([OWN, BLOCK_D], tl.float32)
    begin = tl.maximum(k_start, first - before) // STEP * STEP
    for step in range(begin, tl.minimum(k_stop, first + OWN + after), STEP):
        places_n = step + tl.arange(0, STEP)
        rows_n, held_n = k_base + places_n, (places_n >= k_start) & (places_n < k_stop)
        k_nd = _load(k, k_token, rows_n, held_n, HEAD_DIM, BLOCK_D)
        v_nd = _load(v, v_token, rows_n, held_n, HEAD_DIM, BLOCK_D)
        s_mn = _scores(q_md, k_nd, first, step, k_start, k_stop, before, after, scale)
        dp_mn = tl.dot(do_md, tl.trans(v_nd), input_precision="ieee")
        ds_mn = tl.exp2(s_mn - lse_m[:, None]) * (dp_mn - delta_m[:, None])
        dq_md = tl.dot(ds_mn.to(k_nd.dtype), k_nd, dq_md, "ieee")

    _store(dq + head * HEAD_DIM, heads * HEAD_DIM, rows_m, held_m, dq_md * scale, HEAD_DIM, False)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def key_grads(
    jobs, q, k, v, d_out, lse, delta, dk, dv,
    q_token, q_head, k_token, k_head, v_token, v_head, d_out_token, d_out_head,
    heads, group_size, before, after, scale,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    ADD: tl.constexpr,
):  # fmt: skip
    groups = heads // group_size
    group, first, k_start, k_stop, k_base, q_start, q_stop, q_base = _read_job(jobs, groups)
    places_n = first + tl.arange(0, OWN)
    rows_n, held_n = k_base + places_n, (places_n >= k_start) & (places_n < k_stop)
    k_nd = _load(k + group * k_head, k_token, rows_n, held_n, HEAD_DIM, BLOCK_D)
    v_nd = _load(v + group * v_head, v_token, rows_n, held_n, HEAD_DIM, BLOCK_D)

    dk_nd = tl.zeros([OWN, BLOCK_D], tl.float32)
    dv_nd = tl.zeros([OWN, BLOCK_D], tl.float32)
    # A key is seen from as far after it as a query looks before itself.
    begin = tl.maximum(q_start, first - after) // STEP * STEP
    for member in range(group_size):
        head = group * group_size + member
        for step in range(begin, tl.minimum(q_stop, first + OWN + before), STEP):
            places_m = step + tl.arange(0, STEP)
            rows_m, held_m = q_base + places_m, (places_m >= q_start) & (places_m < q_stop)
            q_md = _load(q + head * q_head, q_token, rows_m, held_m, HEAD_DIM, BLOCK_D)
            do_md = _load(d_out + head * d_out_head, d_out_token, rows_m, held_m, HEAD_DIM, BLOCK_D)
            lse_m = tl.load(lse + rows_m * heads + head, held_m, 0.0)
            delta_m = tl.load(delta + rows_m * heads + head, held_m, 0.0)
            s_nm = _scores(k_nd, q_md, first, step, q_start, q_stop, after, before, scale)
            p_nm = tl.exp2(s_nm - lse_m[None, :])
            dv_nd = tl.dot(p_nm.to(do_md.dtype), do_md, dv_nd, "ieee")
            dp_nm = tl.dot(v_nd, tl.trans(do_md), input_precision="ieee")
            ds_nm = p_nm * (dp_nm - delta_m[None, :])
            dk_nd = tl.dot(ds_nm.to(q_md.dtype), q_md, dk_nd, "ieee")

    _store(dk + group * HEAD_DIM, groups * HEAD_DIM, rows_n, held_n, dk_nd * scale, HEAD_DIM, ADD)
    _store(dv + group * HEAD_DIM, groups * HEAD_DIM, rows_n, held_n, dv_nd, HEAD_DIM, ADD)
