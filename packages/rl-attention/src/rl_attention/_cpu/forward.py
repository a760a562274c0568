"""The forward kernel, for training, prefill and decoding alike."""

import math
from typing import Any

from .._order import PART
from .._runtime import vectors
from .._runtime.jit import helper
from .._runtime.memory import claim
from .._runtime.vectors import multiply, subtract
from . import simd, tiles
from .job import NEXT_TASK, NEXT_WORKER, block_at, job_at
from .simd import LANES, at, load, store
from .tiles import STRIP, TILE, fill, gather, product, scatter, transpose, whole_vectors


def scratch_floats(rows: int, width: int, keys: int) -> int:
    return 3 * rows * (width + LANES) + TILE * (2 * width + STRIP) + rows * (keys + 2 * TILE + 1)


@helper
def _hide(scores: Any, left: int, right: int, first: int, stop: int, peaks: Any) -> None:
    """Sets a row's scores outside `[first, stop)` to -inf, and raises its peaks to the rest."""
    peak = load(peaks, 0)
    for column in range(left, right, LANES):
        seen = simd.keep(load(scores, column), first - column, stop - first, -math.inf)
        store(scores, column, seen)
        peak = vectors.maximum(seen, peak)
    store(peaks, 0, peak)


@helper
def _move_into(sums: Any, part: Any, count: int) -> None:
    """Adds `part` to `sums`, and clears it."""
    for index in range(0, count, LANES):
        store(sums, index, vectors.add(load(sums, index), load(part, index)))
        store(part, index, simd.vector(part, 0.0))


def kernel(pointer: Any) -> None:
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
    out = at(q, most * room)
    peaks = at(out, most * room)
    totals = at(peaks, most * LANES)
    earlier_out = at(totals, most * LANES)
    earlier_totals = at(earlier_out, most * room)
    tile = at(earlier_totals, most * LANES)
    turned = at(tile, TILE * room)
    weights = at(turned, TILE * room)
    sinks = at(weights, STRIP * TILE)
    all_scores = at(sinks, most)
    has_sinks = job.sinks.address != 0
    scale = simd.vector(q, job.scale)

    while True:
        task = claim(pointer, NEXT_TASK)
        if task >= job.block_count * job.groups:
            return
        # Late queries see the most keys, and long tasks should start first.
        block = block_at(job.blocks, job.block_count - 1 - task // job.groups)
        group = task % job.groups
        rows = block.count * members
        tiles.list_queries(job, block, tokens, firsts, stops)
        gather(job.q, tokens, block.count, group, members, q)
        first, stop = firsts[0], stops[rows - 1]
        # A key's lane is then its depth modulo 16, and no tile lies in two parts.
        origin = first & -TILE
        has_parts = origin // PART != (stop - 1) // PART

        # First pass: every score, and each row's largest. An online softmax would rescale at each
        # tile, which would make the bits depend on where the tiles lie.
        fill(peaks, rows * LANES, -math.inf)
        for start in range(origin, stop, TILE):
            used = whole_vectors(tiles.list_keys(job, block, start, first, stop, keys)[1])
            gather(job.k, keys, used, group, 1, tile)
            transpose(turned, tile, used, width)
            scores = at(all_scores, (start - origin) * rows)
            for top in range(0, rows, STRIP):
                bottom = min(top + STRIP, rows)
                left, right = tiles.strip_columns(firsts, stops, top, bottom, start)
                product(
                    at(scores, top * TILE + left), TILE, at(q, top * width), width, 1,
                    at(turned, left), TILE, bottom - top, whole_vectors(right) - left,
                    job.q.dim, False,
                )  # fmt: skip
                for row in range(top, bottom):
                    line = at(scores, row * TILE)
                    peak = at(peaks, row * LANES)
                    _hide(line, left, right, firsts[row] - start, stops[row] - start, peak)

        for row in range(rows):
            peaks[row] = vectors.lane_max(load(peaks, row * LANES))
        if has_sinks:
            tiles.gather_sinks(job, tokens, block.count, group, scale, sinks)
            for row in range(rows):
                peaks[row] = max(peaks[row], sinks[row])
        # Second pass: the weights, their sum, and their products with the values.
        fill(totals, rows * LANES, 0.0)
        fill(out, rows * value_width, 0.0)
        if has_parts:
            fill(earlier_totals, rows * LANES, 0.0)
            fill(earlier_out, rows * value_width, 0.0)
        for start in range(origin, stop, TILE):
            if start % PART == 0 and start > origin:
                _move_into(earlier_totals, totals, rows * LANES)
                _move_into(earlier_out, out, rows * value_width)
            used = tiles.list_keys(job, block, start, first, stop, keys)[1]
            gather(job.v, keys, used, group, 1, tile)
            scores = at(all_scores, (start - origin) * rows)
            for top in range(0, rows, STRIP):
                bottom = min(top + STRIP, rows)
                left, right = tiles.strip_columns(firsts, stops, top, bottom, start)
                if left >= right:
                    continue
                for row in range(top, bottom):
                    largest = peaks[row]
                    total = load(totals, row * LANES)
                    for column in range(left, right, LANES):
                        below = subtract(load(scores, row * TILE + column), largest)
                        weight = simd.exp(multiply(below, scale))
                        store(weights, (row - top) * TILE + column, weight)
                        total = vectors.add(total, weight)
                    store(totals, row * LANES, total)
                product(
                    at(out, top * value_width), value_width, at(weights, left), TILE, 1,
                    at(tile, left * value_width), value_width, bottom - top, value_width,
                    right - left, True,
                )  # fmt: skip

        if has_parts:
            _move_into(totals, earlier_totals, rows * LANES)
            _move_into(out, earlier_out, rows * value_width)
        for row in range(rows):
            denominator = vectors.lane_sum(load(totals, row * LANES))
            if has_sinks:
                denominator += tiles.sink_weight(sinks, row, peaks[row], scale)
            totals[row] = 1 / denominator
            for column in range(row * value_width, (row + 1) * value_width, LANES):
                store(out, column, multiply(load(out, column), totals[row]))
        scatter(job.out, tokens, block.count, group, members, out)
        if job.stats:
            for index in range(block.count):
                head = (tokens[index] * job.groups + group) * members
                stats = at(simd.pointer_like(q, job.stats), 2 * head)
                for member in range(members):
                    stats[2 * member] = peaks[index * members + member]
                    stats[2 * member + 1] = totals[index * members + member]
