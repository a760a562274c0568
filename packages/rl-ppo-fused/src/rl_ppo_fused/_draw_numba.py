"""The CPU kernels for drawing. One thread does a whole row, and nothing is sorted."""

import math
from typing import Any

import numba
import torch
from numba import float32, float64, types, uint64
from torch import Tensor

from . import _simd as simd
from ._arguments import ALL_IDS, KeptIds
from ._jit import cached_if_possible
from ._numba_blocks import BLOCK, block_buffer, describe, helper, item_size, read_block, run_job
from ._numba_floor import floor_of
from ._sampling import GOLDEN, MIX_64, Sampling
from ._simd import LANES, get_float, get_int, splat
from ._softmax import LOWEST

# The fields of a job. OUT and MORE are each kernel's own.
(
    NEXT_THREAD, TOKENS, COLUMNS, FIRST_ID, CAP, SEEDS, POSITIONS, GREEDY, SCALES, TOP_P, TOP_K,
    LIMITS, LOGITS, LOGITS_STRIDE, LOGITS_DTYPE, FLOORS, OUT, MORE,
) = range(1, 19)  # fmt: skip

_GOLDEN, _MIX_64 = uint64(GOLDEN), tuple((uint64(a), uint64(b)) for a, b in MIX_64)
# Noise is at most -log(n / 2^31), which is at most _NOISE + _NOISE_PER_BIT * (the bits of n).
_NOISE, _NOISE_PER_BIT = (127 + 31) * math.log(2), -math.log(2) / 2**23
_MOST_NOISE, _MARGIN = 32 * math.log(2), 0.01  # the margin covers float32's rounding


def truncate(logits: Tensor, rows: Sampling) -> tuple[Tensor, KeptIds]:
    tokens, columns = logits.shape
    floors, counts = rows.scale.new_empty(tokens), rows.limits.new_zeros(tokens + 1)
    scratch = floors.new_empty(torch.get_num_threads(), 2, columns + LANES)
    _launch(_floors_job, logits, rows, floors, counts[1:], scratch)
    offsets = counts.cumsum(0)
    ids = offsets.new_empty(int(offsets[-1]))
    _launch(_kept_job, logits, rows, floors, ids, offsets)
    return floors, KeptIds(ids, offsets)


def choose(logits: Tensor, rows: Sampling, floors: Tensor | None) -> Tensor:
    best = rows.temperature.new_empty(1, 2, len(logits))
    _launch(_choose_job, logits, rows, floors, best, None)
    return best


def _launch(kernel: Any, logits: Tensor, rows: Sampling, *own: Tensor | None) -> None:
    run_job(
        *(kernel, len(logits), logits.numel()),
        *(0, *logits.shape, rows.first_id, float(rows.cap)),
        *(rows.seeds, rows.positions, rows.greedy, rows.scale, rows.top_p, rows.top_k, rows.limits),
        *(*describe(logits), *own),
    )


@helper
def _columns(job: int, row: int) -> int:
    return min(get_int(job, COLUMNS), get_int(get_int(job, LIMITS), row) - get_int(job, FIRST_ID))


@helper
def _read(block: int, job: int, row: int, start: int, count: int) -> float:
    dtype = get_int(job, LOGITS_DTYPE)
    source = get_int(job, LOGITS) + row * get_int(job, LOGITS_STRIDE) + item_size(dtype) * start
    return read_block(block, source, dtype, count, float32(simd.get_double(job, CAP)))


@helper
def _mix_64(x: int) -> int:
    for shift, factor in _MIX_64:
        x = (x ^ (x >> shift)) * factor
    return x ^ (x >> uint64(31))


@cached_if_possible(numba.cfunc, types.void(types.int64))
def _floors_job(job: int) -> None:
    room = 4 * (get_int(job, COLUMNS) + LANES)
    values = get_int(job, MORE) + 2 * room * simd.take_ticket(job + 8 * NEXT_THREAD)
    while True:
        row = simd.take_ticket(job)
        if row >= get_int(job, TOKENS):
            return
        columns, floor, count = _columns(job, row), float32(-math.inf), types.int64(1)
        top_p, top_k = simd.get_double(get_int(job, TOP_P), row), get_int(get_int(job, TOP_K), row)
        if (top_p < 1 or 0 < top_k < columns) and not get_int(get_int(job, GREEDY), row):
            top = _read(values, job, row, types.int64(0), columns)
            scale = get_float(get_int(job, SCALES), row)
            floor, count = floor_of(values, values + room, columns, top, scale, top_p, top_k)
        simd.set_float(get_int(job, FLOORS), row, floor)
        simd.set_int(get_int(job, OUT), row, count)


@cached_if_possible(numba.cfunc, types.void(types.int64))
def _kept_job(job: int) -> None:
    block, ids = block_buffer(), get_int(job, OUT)
    while True:
        row = simd.take_ticket(job)
        if row >= get_int(job, TOKENS):
            return
        columns, floor = _columns(job, row), get_float(get_int(job, FLOORS), row)
        place = get_int(get_int(job, MORE), row)
        if floor == -math.inf:
            simd.set_int(ids, place, ALL_IDS)
            continue
        for start in range(0, columns, BLOCK):
            count = min(BLOCK, columns - start)
            top = _read(block, job, row, start, count)
            for i in range(0, count if top >= floor else 0, LANES):
                lanes = simd.lanes_at_least(simd.load(block + 4 * i), splat(floor))
                while lanes:
                    simd.set_int(ids, place, start + i + simd.lowest_bit(lanes))
                    place, lanes = place + 1, lanes & (lanes - 1)


@cached_if_possible(numba.cfunc, types.void(types.int64))
def _choose_job(job: int) -> None:
    """Works out a score only where a cheap bound says that it may be the best so far."""
    tokens, first_id, floors = get_int(job, TOKENS), get_int(job, FIRST_ID), get_int(job, FLOORS)
    block, integers = block_buffer(), block_buffer()
    while True:
        row = simd.take_ticket(job)
        if row >= tokens:
            return
        columns, scale = _columns(job, row), get_float(get_int(job, SCALES), row)
        floor = max(get_float(floors, row), float32(LOWEST)) if floors else float32(LOWEST)
        greedy = get_int(get_int(job, GREEDY), row) != 0
        key = _mix_64(uint64(get_int(get_int(job, SEEDS), row)) + _GOLDEN)
        key = _mix_64(key + uint64(get_int(get_int(job, POSITIONS), row)) * _GOLDEN)
        best, best_id, best_logit, best_noise = -math.inf, types.int64(0), float32(LOWEST), 0.0

        for start in range(0, columns, BLOCK):
            count = min(BLOCK, columns - start)
            top = _read(block, job, row, start, count)
            lead = (float64(top) - best_logit) * scale - best_noise
            beaten = top <= best_logit if greedy else lead < -_MOST_NOISE - _MARGIN
            if top < floor or (beaten and best > -math.inf):
                continue
            for i in range(0, count, LANES):
                x = simd.load(block + 4 * i)
                lanes = simd.lanes_at_least(x, splat(max(floor, top) if greedy else floor))
                if lanes and not greedy:
                    bits = simd.random_integers(first_id + start + i, key, integers)
                    ahead = splat(_NOISE + _MARGIN - best_noise)
                    ahead = simd.fma(bits, splat(_NOISE_PER_BIT), ahead)
                    ahead = simd.fma(simd.add(x, splat(-best_logit)), splat(scale), ahead)
                    lanes &= simd.lanes_at_least(ahead, splat(0))
                while lanes:
                    lane, lanes = simd.lowest_bit(lanes), lanes & (lanes - 1)
                    logit, noise = get_float(block, i + lane), 0.0
                    if not greedy:
                        v = (simd.get_int32(integers, lane) + 0.5) / 2**31
                        noise = -math.log(-math.log1p(-v))
                    score = float64(logit) * scale + noise
                    if score > best:
                        best, best_id = score, first_id + start + i + lane
                        best_logit, best_noise = logit, noise
        simd.set_double(get_int(job, OUT), row, best)
        simd.set_double(get_int(job, OUT), tokens + row, best_id)
