"""The backward kernel: the gradients of the queries, of the keys and values, or both at once.

A key's chains run through the tasks of its tree in order. Each task publishes the depth up to
which it and all before it are done, and the next one follows a tile behind.
"""

import math
from typing import Any

from . import simd
from .job import NEXT_TASK, NEXT_WORKER, block_at, job_at
from .simd import LANES, at, load, store
from .tiles import (
    STRIP,
    TILE,
    fill,
    gather,
    list_keys,
    list_queries,
    product,
    scatter,
    strip_columns,
    transpose,
    whole_vectors,
)

_ALL_DONE = 2**62


def scratch_floats(rows: int, width: int, keys: int) -> int:
    return 3 * rows * (width + 1) + TILE * (5 * width + 2 * STRIP)


def kernel(pointer: Any) -> None:
    job = job_at(pointer)
    worker = simd.count_up(pointer, NEXT_WORKER)
    if worker >= job.workers:
        return
    members, width, most = job.members, job.width, job.most_rows
    scratch = job.scratch + worker * job.scratch_bytes
    keys = simd.int64s(scratch)
    tokens, firsts, stops = at(keys, TILE), at(keys, TILE + most), at(keys, TILE + 2 * most)
    q = simd.pointer_like(pointer, scratch + 8 * (TILE + 3 * most))
    d_out = at(q, most * width)
    dq = at(d_out, most * width)
    k = at(dq, most * width)
    k_turned, v_turned = at(k, TILE * width), at(k, 2 * TILE * width)
    dk, dv = at(k, 3 * TILE * width), at(k, 4 * TILE * width)
    weights = at(dv, TILE * width)
    d_scores = at(weights, STRIP * TILE)
    peaks = at(d_scores, STRIP * TILE)
    shares, deltas = at(peaks, most), at(peaks, 2 * most)
    scale, factor = simd.vector(q, job.scale), simd.vector(q, job.scale / math.log(2))
    of_queries, of_keys = job.dq.address != 0, job.dk.address != 0

    while True:
        task = simd.count_up(pointer, NEXT_TASK)
        if task >= job.block_count * job.groups:
            return
        block = block_at(job.blocks, task // job.groups)
        group, rows = task % job.groups, block.count * members
        progress = at(simd.int64s(job.progress), task)
        follows, previous = of_keys and block.follows != 0, at(progress, -job.groups)
        list_queries(job, block, tokens, firsts, stops)
        gather(job, job.q, tokens, block.count, group, members, q)
        gather(job, job.d_out, tokens, block.count, group, members, d_out)
        gather(job, job.out, tokens, block.count, group, members, dq)
        for index in range(block.count):
            head = (tokens[index] * job.groups + group) * members
            stats = at(simd.pointer_like(q, job.stats), 2 * head)
            for member in range(members):
                row = index * members + member
                peaks[row], shares[row] = stats[2 * member], stats[2 * member + 1]
                total = simd.vector(q, 0.0)
                for column in range(row * width, (row + 1) * width, LANES):
                    total = simd.fma(load(d_out, column), load(dq, column), total)
                deltas[row] = simd.lane_sum(total)
        fill(dq, rows * width, 0.0)

        first, stop = firsts[0], stops[rows - 1]
        for start in range(first, stop, TILE):
            first_held, stop_held = list_keys(job, block, start, first, stop, keys)
            if first_held == stop_held:
                continue
            used = whole_vectors(stop_held)
            gather(job, job.v, keys, used, group, 1, k)
            transpose(v_turned, k, used, width)
            gather(job, job.k, keys, used, group, 1, k)
            transpose(k_turned, k, used, width)
            if follows:
                simd.wait_for(previous, start + TILE)
            if of_keys:
                gather(job, job.dk, keys, stop_held, group, 1, dk)
                gather(job, job.dv, keys, stop_held, group, 1, dv)

            for top in range(0, rows, STRIP):
                bottom = min(top + STRIP, rows)
                left, right = strip_columns(firsts, stops, top, bottom, start)
                left, right = max(left, first_held & -LANES), min(right, stop_held)
                if left >= right:
                    continue
                height, columns = bottom - top, whole_vectors(right) - left
                own_q, own_d_out = at(q, top * width), at(d_out, top * width)
                product(
                    at(weights, left), TILE, own_q, width, 1,
                    at(k_turned, left), TILE, height, columns, job.head_dim, False,
                )  # fmt: skip
                product(
                    at(d_scores, left), TILE, own_d_out, width, 1,
                    at(v_turned, left), TILE, height, columns, job.head_dim, False,
                )  # fmt: skip
                for row in range(top, bottom):
                    peak, share, delta = peaks[row], shares[row], deltas[row]
                    nearest, seen = firsts[row] - start, stops[row] - firsts[row]
                    for column in range(left, right, LANES):
                        place = (row - top) * TILE + column
                        below = simd.subtract(load(weights, place), peak)
                        below = simd.keep(below, nearest - column, seen, -math.inf)
                        weight = simd.multiply(simd.exp2(simd.multiply(below, factor)), share)
                        slope = simd.multiply(simd.subtract(load(d_scores, place), delta), scale)
                        store(weights, place, weight)
                        store(d_scores, place, simd.multiply(weight, slope))
                if of_keys:
                    product(
                        at(dv, left * width), width, at(weights, left), 1, TILE,
                        own_d_out, width, right - left, width, height, True,
                    )  # fmt: skip
                    product(
                        at(dk, left * width), width, at(d_scores, left), 1, TILE,
                        own_q, width, right - left, width, height, True,
                    )  # fmt: skip
                if of_queries:
                    product(
                        at(dq, top * width), width, at(d_scores, left), TILE, 1,
                        at(k, left * width), width, height, width, right - left, True,
                    )  # fmt: skip

            if of_keys:
                scatter(job, job.dk, keys, stop_held, group, 1, dk)
                scatter(job, job.dv, keys, stop_held, group, 1, dv)
                simd.publish(progress, start + TILE)

        if of_queries:
            scatter(job, job.dq, tokens, block.count, group, members, dq)
        if follows:
            simd.wait_for(previous, _ALL_DONE)
        simd.publish(progress, _ALL_DONE)
