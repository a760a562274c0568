"""The backward kernel: the gradients of the queries, of the keys and values, or both at once.

A key's chains run through the tasks of its tree in order. Each task publishes the depth up to
which it and all before it are done, and the next one follows a tile behind.
"""

import math
from typing import Any

import numpy as np

from .._runtime import vectors
from .._runtime.jit import helper
from .._runtime.memory import claim
from .._runtime.vectors import multiply, subtract
from . import simd, tiles
from .job import NEXT_TASK, NEXT_WORKER, block_at, job_at
from .matrices import pair_columns, pair_rows, paired_product
from .simd import LANES, at, load, store
from .tiles import STRIP, TILE, fill, gather, product, scatter, transpose, whole_vectors

_ALL_DONE = 2**62


def scratch_floats(rows: int, width: int, keys: int) -> int:
    return rows * (5 * width + 4) + TILE * (5 * width + 3 * STRIP)


def kernel(pointer: Any) -> None:
    _work(pointer, None)


def paired_kernel(pointer: Any) -> None:
    """For bfloat16 tensors. The weights and their gradients are rounded, as on tensor cores."""
    _work(pointer, True)


@helper
def _work(pointer: Any, pairs: Any) -> None:
    # numba compiles only one side of each test for None, so a kernel has no code of the other.
    if pairs is None:
        times, shift = product, 0
    else:
        times, shift = paired_product, 1  # from a step of a chain to its place
    job = job_at(pointer)
    worker = claim(pointer, NEXT_WORKER)
    # The whole team of threads comes, but only this many have scratch memory.
    if worker >= job.workers:
        return
    members = job.members
    width = whole_vectors(job.q.dim)
    value_width = whole_vectors(job.v.dim)
    room = max(width, value_width)
    most = job.most_rows
    scratch = job.scratch + worker * job.scratch_bytes
    # The kernel allocates nothing. These arrays must fit in what `scratch_floats` reserves.
    keys = simd.int64s(scratch)
    tokens = at(keys, TILE)
    firsts = at(keys, TILE + most)
    stops = at(keys, TILE + 2 * most)
    q = simd.pointer_like(pointer, scratch + 8 * (TILE + 3 * most))
    d_out = at(q, most * room)
    dq = at(d_out, most * room)
    k = at(dq, most * room)
    k_turned, v_turned = at(k, TILE * room), at(k, 2 * TILE * room)
    dk, dv = at(k, 3 * TILE * room), at(k, 4 * TILE * room)
    weights = at(dv, TILE * room)
    d_scores = at(weights, STRIP * TILE)
    peaks = at(d_scores, STRIP * TILE)
    shares = at(peaks, most)
    deltas = at(peaks, 2 * most)
    sinks = at(peaks, 3 * most)
    # The left operands whose steps run along their rows. In pairs they need a copy.
    left_q, left_d_out, left_d_scores = q, d_out, d_scores
    if pairs is not None:
        left_q = at(peaks, 4 * most)
        left_d_out = at(left_q, most * room)
        left_d_scores = at(left_d_out, most * room)
    scale = simd.vector(q, job.scale)
    of_queries = job.dq.address != 0
    of_keys = job.dk.address != 0
    of_sinks = job.d_sinks.address != 0

    while True:
        # Tasks are claimed in order, so the one that this waits for is always running or done.
        task = claim(pointer, NEXT_TASK)
        if task >= job.block_count * job.groups:
            return
        block = block_at(job.blocks, task // job.groups)
        group = task % job.groups
        rows = block.count * members
        progress = at(simd.int64s(job.progress), task)
        follows = of_keys and block.follows != 0
        previous = at(progress, -job.groups)
        tiles.list_queries(job, block, tokens, firsts, stops)
        gather(job.q, tokens, block.count, group, members, q)
        gather(job.d_out, tokens, block.count, group, members, d_out)
        # `dq` holds the output for now, to get the `out . d_out` that softmax's gradient needs.
        gather(job.out, tokens, block.count, group, members, dq)
        if of_sinks:
            tiles.gather_sinks(job, tokens, block.count, group, scale, sinks)
        for index in range(block.count):
            head = (tokens[index] * job.groups + group) * members
            stats = at(simd.pointer_like(q, job.stats), 2 * head)
            for member in range(members):
                row = index * members + member
                peaks[row] = stats[2 * member]
                shares[row] = stats[2 * member + 1]
                total = simd.vector(q, 0.0)
                for column in range(row * value_width, (row + 1) * value_width, LANES):
                    total = vectors.fma(load(d_out, column), load(dq, column), total)
                deltas[row] = vectors.lane_sum(total)
                if of_sinks:  # a sink is a key whose value is zero
                    weight_of_sink = tiles.sink_weight(sinks, row, peaks[row], scale) * shares[row]
                    d_sinks = simd.pointer_like(q, job.d_sinks.address)
                    d_sinks[head + member] = -(weight_of_sink * deltas[row])
        fill(dq, rows * width, 0.0)
        if pairs is not None:
            pair_columns(left_q, q, width, rows, width)
            pair_columns(left_d_out, d_out, value_width, rows, value_width)
            pair_rows(q, width, rows, width)
            pair_rows(d_out, value_width, rows, value_width)

        first, stop = firsts[0], stops[rows - 1]
        for start in range(first, stop, TILE):
            first_held, stop_held = tiles.list_keys(job, block, start, first, stop, keys)
            if first_held == stop_held:
                continue
            used = whole_vectors(stop_held)
            # The values pass through `k` first, as only their transpose is used.
            gather(job.v, keys, used, group, 1, k)
            transpose(v_turned, k, used, value_width, value_width)
            gather(job.k, keys, used, group, 1, k)
            transpose(k_turned, k, used, width, width)
            if pairs is not None:
                pair_rows(v_turned, np.int64(TILE), value_width, used)
                pair_rows(k_turned, np.int64(TILE), width, used)
                pair_rows(k, width, used, width)
            if follows:
                simd.wait_for(previous, start + TILE)
            if of_keys:
                # The chains go on from where the earlier tasks left them.
                gather(job.dk, keys, stop_held, group, 1, dk)
                gather(job.dv, keys, stop_held, group, 1, dv)

            for top in range(0, rows, STRIP):
                bottom = min(top + STRIP, rows)
                left, right = tiles.strip_columns(firsts, stops, top, bottom, start)
                left, right = max(left, first_held & -LANES), min(right, stop_held)
                if left >= right:
                    continue
                height = bottom - top
                columns = whole_vectors(right) - left
                # The weights are worked out again, since storing them would take a square of
                # memory.
                times(
                    at(weights, left), TILE, at(left_q, top * width), width, 1,
                    at(k_turned, left), TILE, height, columns, job.q.dim, False,
                )  # fmt: skip
                times(
                    at(d_scores, left), TILE, at(left_d_out, top * value_width), value_width, 1,
                    at(v_turned, left), TILE, height, columns, job.v.dim, False,
                )  # fmt: skip
                for row in range(top, bottom):
                    peak = peaks[row]
                    share = shares[row]
                    delta = deltas[row]
                    nearest = firsts[row] - start
                    seen = stops[row] - firsts[row]
                    for column in range(left, right, LANES):
                        place = (row - top) * TILE + column
                        below = subtract(load(weights, place), peak)
                        below = simd.keep(below, nearest - column, seen, -math.inf)
                        weight = multiply(simd.exp(multiply(below, scale)), share)
                        slope = multiply(subtract(load(d_scores, place), delta), scale)
                        store(weights, place, weight)
                        store(d_scores, place, multiply(weight, slope))
                if pairs is not None:
                    line = np.int64(TILE)
                    pair_columns(at(left_d_scores, left), at(d_scores, left), line, height, columns)
                    pair_rows(at(d_scores, left), line, height, columns)
                    pair_rows(at(weights, left), line, height, columns)
                if of_keys:
                    own_q = at(q, (top >> shift) * width)
                    own_d_out = at(d_out, (top >> shift) * value_width)
                    times(
                        at(dv, left * value_width), value_width, at(weights, left), 1, TILE,
                        own_d_out, value_width, right - left, value_width, height, True,
                    )  # fmt: skip
                    times(
                        at(dk, left * width), width, at(d_scores, left), 1, TILE,
                        own_q, width, right - left, width, height, True,
                    )  # fmt: skip
                if of_queries:
                    times(
                        at(dq, top * width), width, at(left_d_scores, left), TILE, 1,
                        at(k, (left >> shift) * width), width, height, width, right - left, True,
                    )  # fmt: skip

            if of_keys:
                scatter(job.dk, keys, stop_held, group, 1, dk)
                scatter(job.dv, keys, stop_held, group, 1, dv)
                simd.publish(progress, start + TILE)

        if of_queries:
            scatter(job.dq, tokens, block.count, group, members, dq)
        if follows:
            # The next task looks only at this one, so "done" must cover all earlier ones too.
            simd.wait_for(previous, _ALL_DONE)
        simd.publish(progress, _ALL_DONE)
