"""The forward kernel, for training, prefill and decoding alike.

A block of queries with one key-value head goes through three phases: its scores, its weighted sums
over each part of the keys, and the sum of those. Usually one task does all three. Where there are
too few such tasks for the threads, as when one long sequence is decoded, each is *split*: several
tasks share out its parts in the first two phases. The sums and their order stay the same.
"""

import math
from typing import Any, NamedTuple

from .._order import PART
from .._runtime import vectors
from .._runtime.jit import helper
from .._runtime.memory import claim
from .._runtime.vectors import multiply, subtract
from . import few_rows, simd, tiles
from .job import FINISHED, NEXT_TASK, NEXT_WORKER, block_at, job_at
from .matrices import pair_columns, paired_product
from .simd import LANES, at, load, store
from .tiles import STRIP, TILE, fill, gather, product, scatter, transpose, whole_vectors

_MOST_SPLITS = 32
_SCORE, _WEIGH, _FINISH = range(3)


class _Task(NamedTuple):
    """What a thread works on, and the memory that it does so in."""

    block: int  # its number
    queries: int
    group: int
    rows: int
    first: int  # the depths that any of the rows sees
    stop: int
    split: int  # it takes every `splits`-th part from this one on
    splits: int
    # The thread's own:
    keys: Any
    tokens: Any
    firsts: Any
    stops: Any
    q: Any
    peaks: Any
    sinks: Any
    tile: Any
    turned: Any
    weights: Any
    # Handed from one phase to the next:
    split_peaks: Any
    parts: Any  # for each, the rows' denominators in lanes and then their outputs
    scores: Any


def scratch_floats(rows: int, width: int, keys: int) -> int:
    """Of one thread's own memory, and of the area in which one block's phases meet."""
    own = rows * (width + LANES + 1) + TILE * (2 * width + STRIP)
    parts = keys // PART + 2
    return own + rows * (_MOST_SPLITS + parts * (LANES + width) + keys + 2 * TILE)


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
def _part_count(task: Any) -> int:
    return (task.stop - 1) // PART - task.first // PART + 1


@helper
def _tiles_of(task: Any, part: int) -> Any:
    """Tiles start at multiples of 64, so a key's lane is its depth modulo 16."""
    begin = (task.first // PART + part) * PART
    return max(begin, task.first & -TILE), min(begin + PART, task.stop)


@helper
def _scores_at(task: Any, start: int) -> Any:
    return at(task.scores, (start - (task.first & -TILE)) * task.rows)


@helper
def _score(job: Any, task: Any, pairs: Any) -> None:
    """Every score, and each row's largest.

    An online softmax would rescale at each tile, which would make the bits depend on where the
    tiles lie.
    """
    width = whole_vectors(job.q.dim)
    rows = task.rows
    block = block_at(job.blocks, task.block)
    is_direct = rows <= job.direct_rows
    gather(job.q, task.tokens, task.queries, task.group, job.members, task.q)
    # numba compiles only one side of each test for None.
    if pairs is None:
        times, places = product, width
    else:
        times, places = paired_product, width // 2
        pair_columns(task.q, task.q, width, rows, width)
    fill(task.peaks, rows * LANES, -math.inf)
    for part in range(task.split, _part_count(task), task.splits):
        begin, end = _tiles_of(task, part)
        for start in range(begin, end, TILE):
            if not is_direct:
                used = tiles.list_keys(job, block, start, task.first, task.stop, task.keys)[1]
                used = whole_vectors(used)
                gather(job.k, task.keys, used, task.group, 1, task.tile)
                if pairs is not None:
                    pair_columns(task.tile, task.tile, width, used, width)
                transpose(task.turned, task.tile, used, width, places)
            scores = _scores_at(task, start)
            for top in range(0, rows, STRIP):
                bottom = min(top + STRIP, rows)
                left, right = tiles.strip_columns(task.firsts, task.stops, top, bottom, start)
                if is_direct:
                    few_rows.score(job, block, task, start, left, right, scores)
                else:
                    times(
                        at(scores, top * TILE + left), TILE, at(task.q, top * width), width, 1,
                        at(task.turned, left), TILE, bottom - top, whole_vectors(right) - left,
                        job.q.dim, False,
                    )  # fmt: skip
                for row in range(top, bottom):
                    first, stop = task.firsts[row] - start, task.stops[row] - start
                    peak = at(task.peaks, row * LANES)
                    _hide(at(scores, row * TILE), left, right, first, stop, peak)
    for row in range(rows):
        task.split_peaks[task.split * rows + row] = vectors.lane_max(load(task.peaks, row * LANES))


@helper
def _find_peaks(job: Any, task: Any) -> None:
    """Each row's largest score over all splits, or its sink if that is larger."""
    has_sinks = job.sinks.address != 0
    if has_sinks:
        scale = simd.vector(task.q, job.scale)
        tiles.gather_sinks(job, task.tokens, task.queries, task.group, scale, task.sinks)
    for row in range(task.rows):
        peak = task.split_peaks[row]
        for split in range(1, task.splits):
            peak = max(peak, task.split_peaks[split * task.rows + row])
        task.peaks[row] = max(peak, task.sinks[row]) if has_sinks else peak


@helper
def _weigh(job: Any, task: Any) -> None:
    """For each part: the weights, their sum, and their products with the values."""
    width = whole_vectors(job.v.dim)
    rows = task.rows
    block = block_at(job.blocks, task.block)
    is_direct = rows <= job.direct_rows
    scale = simd.vector(task.q, job.scale)
    for part in range(task.split, _part_count(task), task.splits):
        totals = at(task.parts, part * rows * (LANES + width))
        out = at(totals, rows * LANES)
        fill(totals, rows * (LANES + width), 0.0)
        begin, end = _tiles_of(task, part)
        for start in range(begin, end, TILE):
            if not is_direct:
                used = tiles.list_keys(job, block, start, task.first, task.stop, task.keys)[1]
                gather(job.v, task.keys, used, task.group, 1, task.tile)
            scores = _scores_at(task, start)
            for top in range(0, rows, STRIP):
                bottom = min(top + STRIP, rows)
                left, right = tiles.strip_columns(task.firsts, task.stops, top, bottom, start)
                if left >= right:
                    continue
                for row in range(top, bottom):
                    largest = task.peaks[row]
                    total = load(totals, row * LANES)
                    for column in range(left, right, LANES):
                        below = subtract(load(scores, row * TILE + column), largest)
                        weight = simd.exp(multiply(below, scale))
                        store(task.weights, (row - top) * TILE + column, weight)
                        total = vectors.add(total, weight)
                    store(totals, row * LANES, total)
                if is_direct:
                    few_rows.weigh(job, block, task, start, left, right, out)
                else:
                    product(
                        at(out, top * width), width, at(task.weights, left), TILE, 1,
                        at(task.tile, left * width), width, bottom - top, width, right - left, True,
                    )  # fmt: skip


@helper
def _finish(job: Any, task: Any) -> None:
    """Adds the parts in their order, divides, and writes the rows out."""
    width = whole_vectors(job.v.dim)
    members = job.members
    size = task.rows * (LANES + width)
    totals = task.parts
    out = at(totals, task.rows * LANES)
    scale = simd.vector(task.q, job.scale)
    for part in range(1, _part_count(task)):
        for index in range(0, size, LANES):
            later = load(totals, part * size + index)
            store(totals, index, vectors.add(load(totals, index), later))
    for row in range(task.rows):
        denominator = vectors.lane_sum(load(totals, row * LANES))
        if job.sinks.address:
            denominator += tiles.sink_weight(task.sinks, row, task.peaks[row], scale)
        totals[row] = 1 / denominator
        for column in range(row * width, (row + 1) * width, LANES):
            store(out, column, multiply(load(out, column), totals[row]))
    scatter(job.out, task.tokens, task.queries, task.group, members, out)
    for index in range(task.queries if job.stats else 0):
        head = (task.tokens[index] * job.groups + task.group) * members
        stats = at(simd.pointer_like(task.q, job.stats), 2 * head)
        for member in range(members):
            stats[2 * member] = task.peaks[index * members + member]
            stats[2 * member + 1] = totals[index * members + member]


@helper
def _count_work(job: Any) -> Any:
    """The number of blocks that have queries, and into how many tasks each is split.

    The kernel works these out itself, as a recorded call runs on tables that change.
    """
    blocks = job.block_count
    while blocks and not block_at(job.blocks, blocks - 1).count:
        blocks -= 1
    splits = 1
    if job.workers > 1 and blocks * job.groups <= job.areas:
        for index in range(blocks):
            block = block_at(job.blocks, index)
            last_part = (min(block.length, block.depth + block.count + job.after) - 1) // PART
            splits = max(splits, last_part - max(0, block.depth - job.before) // PART + 1)
    return blocks, min(splits, _MOST_SPLITS)


@helper
def _task(pointer: Any, number: int, group: int, split: int, splits: int, places: Any) -> Any:
    """Lays out scratch memory as `scratch_floats` reserves it: the kernel allocates nothing."""
    job = job_at(pointer)
    block = block_at(job.blocks, number)
    worker, area = places
    width = whole_vectors(max(job.q.dim, job.v.dim))
    most = job.most_rows
    keys = simd.int64s(job.scratch + worker * job.scratch_bytes)
    tokens = at(keys, TILE)
    firsts = at(tokens, most)
    stops = at(firsts, most)
    tiles.list_queries(job, block, tokens, firsts, stops)
    rows = block.count * job.members
    first, stop = firsts[0], stops[rows - 1]

    floats = job.scratch + 8 * (TILE + 3 * most)
    q = simd.pointer_like(pointer, floats + worker * job.scratch_bytes)
    peaks = at(q, most * width)
    sinks = at(peaks, most * LANES)
    tile = at(sinks, most)
    turned = at(tile, TILE * width)
    weights = at(turned, TILE * width)
    own = most * (width + LANES + 1) + TILE * (2 * width + STRIP)
    split_peaks = at(simd.pointer_like(pointer, floats + area * job.scratch_bytes), own)
    parts = at(split_peaks, most * _MOST_SPLITS)
    scores = at(parts, ((stop - 1) // PART - first // PART + 1) * rows * (LANES + width))
    return _Task(
        number, int(block.count), group, rows, first, stop, split, splits, keys, tokens, firsts,
        stops, q, peaks, sinks, tile, turned, weights, split_peaks, parts, scores,
    )  # fmt: skip


def kernel(pointer: Any) -> None:
    _work(pointer, None)


def paired_kernel(pointer: Any) -> None:
    """For bfloat16 tensors, and no `direct_rows`. Only the scores are multiplied in pairs.

    The weights are not rounded, so the output has `kernel`'s bits unless a score meets a subnormal.
    """
    _work(pointer, True)


@helper
def _work(pointer: Any, pairs: Any) -> None:
    job = job_at(pointer)
    worker = claim(pointer, NEXT_WORKER)
    # The whole team of threads comes, but only this many have scratch memory.
    if worker >= job.workers:
        return
    blocks, splits = _count_work(job)
    is_split = splits > 1
    wholes = blocks * job.groups
    each_phase = wholes * splits
    tasks = 2 * each_phase + wholes if is_split else wholes
    while True:
        number = claim(pointer, NEXT_TASK)
        if number >= tasks:
            return
        phase = number // each_phase
        whole = number % wholes
        # Late queries see the most keys, and long tasks should start first.
        block = blocks - 1 - whole // job.groups
        places = worker, whole if is_split else worker
        split = number % each_phase // wholes
        task = _task(pointer, block, whole % job.groups, split, splits, places)
        if is_split:
            # Tasks are claimed in order, so those that this waits for are all under way.
            simd.wait_for(simd.counter(pointer, FINISHED), phase * each_phase)
        if phase == _SCORE:
            _score(job, task, pairs)
        if phase != _SCORE or not is_split:
            _find_peaks(job, task)
        if phase == _WEIGH or not is_split:
            _weigh(job, task)
        if phase == _FINISH or not is_split:
            _finish(job, task)
        if is_split:
            simd.count_up(simd.counter(pointer, FINISHED))
