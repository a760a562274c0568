"""The CPU kernels for drawing. One thread does a whole row, and nothing is sorted."""

import math
from typing import Any

import torch
from llvmlite import ir
from numba import float32, float64, types, uint64
from torch import Tensor

from .._common import simd
from .._common.arguments import ALL_IDS, KeptIds
from .._common.jobs import BLOCK, block_buffer, describe, run_job
from .._common.simd import LANES, get_float, splat
from .._log_probs.cpu_blocks import item_size, read_block
from .._log_probs.softmax import LOWEST
from .._portable import formulas
from .._runtime import llvm
from .._runtime.jit import helper, native_kernel
from .._runtime.llvm import I32, I64, like, operation
from .._runtime.memory import claim, get_int, set_int
from .._runtime.vectors import add, fma
from .cpu_floor import floor_of
from .rules import GOLDEN, MIX_32, MIX_64, SamplingRows

# The fields of a job. OUT and MORE are each kernel's own.
(
    NEXT_THREAD, TOKENS, COLUMNS, FIRST_ID, CAP, SEEDS, POSITIONS, GREEDY, SCALES, TOP_P, TOP_K,
    LIMITS, LOGITS, LOGITS_STRIDE, LOGITS_DTYPE, FLOORS, OUT, MORE,
) = range(1, 19)  # fmt: skip

_GOLDEN = uint64(GOLDEN)
_MIX_64 = tuple((uint64(a), uint64(b)) for a, b in MIX_64)
# Noise is at most -log(n / 2^31), which is at most _NOISE + _NOISE_PER_BIT * (the bits of n).
_NOISE = (127 + 31) * math.log(2)
_NOISE_PER_BIT = -math.log(2) / 2**23
_MOST_NOISE = 32 * math.log(2)
_MARGIN = 0.01  # covers float32's rounding


def truncate(logits: Tensor, rows: SamplingRows) -> tuple[Tensor, KeptIds]:
    tokens, columns = logits.shape
    floors = rows.scale.new_empty(tokens)
    # The first pass counts each row's kept ids, so that the second knows where to put them.
    counts = rows.limits.new_zeros(tokens + 1)
    scratch = floors.new_empty(torch.get_num_threads(), 2, columns + LANES)
    _launch(_floors_job, logits, rows, floors, counts[1:], scratch)
    offsets = counts.cumsum(0)
    ids = offsets.new_empty(int(offsets[-1]))
    _launch(_kept_job, logits, rows, floors, ids, offsets)
    return floors, KeptIds(ids, offsets)


def choose(logits: Tensor, rows: SamplingRows, floors: Tensor | None) -> Tensor:
    best = rows.temperature.new_empty(1, 2, len(logits))
    _launch(_choose_job, logits, rows, floors, best, None)
    return best


def _launch(kernel: Any, logits: Tensor, rows: SamplingRows, *own: Tensor | None) -> None:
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


@operation(simd.VECTOR)
def _random_integers(b: Any, first_id: Any, key: Any, out: Any) -> Any:
    """Store the int32 `n` of `rules` for the ids from `first_id` on, in `out`.

    Returns the bits of each `float32(n)`, as a number: at most `2^23 * (log2(n) + 127)`.
    """

    def mix(x: Any) -> Any:
        for shift, factor in MIX_32:
            x = b.mul(b.xor(x, b.lshr(x, like(x, shift))), like(x, factor))
        return b.xor(x, b.lshr(x, like(x, 16)))

    halves = b.add(first_id, key), b.lshr(key, I64(32))
    low, high = (llvm.splat(b, b.trunc(half, I32), LANES) for half in halves)
    n = b.lshr(mix(b.xor(mix(b.add(low, low.type([*range(LANES)]))), high)), like(low, 1))
    llvm.write(b, out, n)
    floats = ir.VectorType(llvm.F32, LANES)
    return b.sitofp(b.bitcast(b.sitofp(n, floats), n.type), floats)


@native_kernel
def _floors_job(job: int) -> None:
    room = 4 * (get_int(job, COLUMNS) + LANES)
    values = get_int(job, MORE) + 2 * room * claim(job, NEXT_THREAD)
    while True:
        row = claim(job, 0)
        if row >= get_int(job, TOKENS):
            return
        columns = _columns(job, row)
        floor = float32(-math.inf)
        count = types.int64(1)
        top_p, top_k = simd.get_double(get_int(job, TOP_P), row), get_int(get_int(job, TOP_K), row)
        if (top_p < 1 or 0 < top_k < columns) and not get_int(get_int(job, GREEDY), row):
            top = _read(values, job, row, types.int64(0), columns)
            scale = get_float(get_int(job, SCALES), row)
            floor, count = floor_of(values, values + room, columns, top, scale, top_p, top_k)
        simd.set_float(get_int(job, FLOORS), row, floor)
        set_int(get_int(job, OUT), row, count)


@native_kernel
def _kept_job(job: int) -> None:
    block = block_buffer()
    ids = get_int(job, OUT)
    while True:
        row = claim(job, 0)
        if row >= get_int(job, TOKENS):
            return
        columns = _columns(job, row)
        floor = get_float(get_int(job, FLOORS), row)
        place = get_int(get_int(job, MORE), row)
        if floor == -math.inf:
            set_int(ids, place, ALL_IDS)
            continue
        for start in range(0, columns, BLOCK):
            count = min(BLOCK, columns - start)
            top = _read(block, job, row, start, count)
            for i in range(0, count if top >= floor else 0, LANES):
                lanes = simd.lanes_at_least(simd.load(block + 4 * i), splat(floor))
                while lanes:
                    set_int(ids, place, start + i + simd.lowest_bit(lanes))
                    place = place + 1
                    lanes = lanes & (lanes - 1)


@native_kernel
def _choose_job(job: int) -> None:
    """Works out a score only where a cheap bound says that it may be the best so far."""
    tokens = get_int(job, TOKENS)
    first_id = get_int(job, FIRST_ID)
    floors = get_int(job, FLOORS)
    block = block_buffer()
    integers = block_buffer()
    while True:
        row = claim(job, 0)
        if row >= tokens:
            return
        columns = _columns(job, row)
        scale = get_float(get_int(job, SCALES), row)
        floor = max(get_float(floors, row), float32(LOWEST)) if floors else float32(LOWEST)
        greedy = get_int(get_int(job, GREEDY), row) != 0
        key = _mix_64(uint64(get_int(get_int(job, SEEDS), row)) + _GOLDEN)
        key = _mix_64(key + uint64(get_int(get_int(job, POSITIONS), row)) * _GOLDEN)
        best = -math.inf
        best_id = types.int64(0)
        best_logit = float32(LOWEST)
        best_noise = 0.0

        for start in range(0, columns, BLOCK):
            count = min(BLOCK, columns - start)
            top = _read(block, job, row, start, count)
            # Skip a block whose best logit could not win even with the most noise.
            lead = (float64(top) - best_logit) * scale - best_noise
            beaten = top <= best_logit if greedy else lead < -_MOST_NOISE - _MARGIN
            if top < floor or (beaten and best > -math.inf):
                continue
            for i in range(0, count, LANES):
                x = simd.load(block + 4 * i)
                lanes = simd.lanes_at_least(x, splat(max(floor, top) if greedy else floor))
                if lanes and not greedy:
                    # A float's bits bound its logarithm, so most lanes are ruled out with no `log`.
                    bits = _random_integers(first_id + start + i, key, integers)
                    ahead = splat(_NOISE + _MARGIN - best_noise)
                    ahead = fma(bits, splat(_NOISE_PER_BIT), ahead)
                    ahead = fma(add(x, splat(-best_logit)), splat(scale), ahead)
                    lanes &= simd.lanes_at_least(ahead, splat(0))
                while lanes:
                    # Lowest id first, and only a better score replaces it: that settles ties.
                    lane = simd.lowest_bit(lanes)
                    lanes = lanes & (lanes - 1)
                    logit = get_float(block, i + lane)
                    noise = 0.0
                    if not greedy:
                        v = (simd.get_int32(integers, lane) + 0.5) / 2**31
                        noise = -formulas.log(-formulas.log1p(-v))
                    score = float64(logit) * scale + noise
                    if score > best:
                        best, best_id = score, first_id + start + i + lane
                        best_logit, best_noise = logit, noise
        simd.set_double(get_int(job, OUT), row, best)
        simd.set_double(get_int(job, OUT), tokens + row, best_id)
