"""Finds the lowest logit that top-k and top-p keep, by halving its range with vector passes."""

import math

from numba import float32, float64, types

from .._common import simd
from .._common.simd import LANES, get_float, set_float, splat
from .._log_probs.softmax import LOWEST
from .._runtime.exp import exp
from .._runtime.jit import helper
from .._runtime.memory import copy_bytes
from .._runtime.vectors import add, lane_max, lane_sum, multiply


@helper
def floor_of(
    values: int, weights: int, count: int, top: float, scale: float, top_p: float, top_k: int
) -> tuple[float, int]:
    """A row's floor and how many ids it keeps; -inf and 1, for `ALL_IDS`, if the row is not finite.

    `values` holds the row, padded with -inf, and `weights` has as much room. Both are overwritten.
    """
    bottoms = splat(math.inf)
    below_infinity = types.int64(-1)
    unweighted = types.int64(0)
    for i in range(0, count, LANES):
        x = simd.load(values + 4 * i)
        below_infinity &= simd.lanes_below(x, splat(math.inf))
        finite = simd.where_at_least(x, splat(LOWEST), x, bottoms)
        bottoms = simd.where_at_least(finite, bottoms, bottoms, finite)
    floor = -lane_max(multiply(bottoms, splat(-1)))
    if below_infinity != (1 << LANES) - 1 or floor > top:
        return float32(-math.inf), types.int64(1)

    kept = count
    ceiling = float32(math.inf)
    if 0 < top_k < count:
        # The search reorders its input, and top-p still needs the values, so it gets a copy.
        copy_bytes(weights, values, 4 * (count + -count % LANES))
        floor, kept = _search(weights, unweighted, count, float64(top_k), floor, top)
        if top_p < 1:
            count = _compact(values, unweighted, count, floor, ceiling)[0]
    if top_p < 1:
        for i in range(0, count, LANES):
            d = simd.shifted(simd.load(values + 4 * i), splat(top), splat(scale))
            simd.store(weights + 4 * i, exp(d))
        need = top_p * _weigh(values, weights, count, floor)[0]
        # Lower logits have a weight of 0.
        floor = float32(max(float64(floor), float64(top) - 64 / float64(scale)))
        floor, kept = _search(values, weights, count, need, floor, top)
    return floor, kept


@helper
def _search(
    values: int, weights: int, count: int, need: float, low: float, high: float
) -> tuple[float, int]:
    """The highest floor in `[low, high]` that keeps a weight of `need`, and how many it keeps."""
    kept = types.int64(0)
    while True:
        # Values from `low` up to `ceiling` are undecided. Once they are few, the rest are dropped.
        ceiling = float32(math.inf)
        from_low = count
        above = types.int64(0)
        weight_above = 0.0
        for _ in range(8):
            if low >= high or from_low - above <= count // 16:
                break
            middle = float32((float64(low) + float64(high)) / 2)
            # Between neighbouring floats the middle may round down, and the search would stand
            # still.
            middle = middle if middle > low else high
            weight, found = _weigh(values, weights, count, middle)
            if weight >= need:
                low = middle
                from_low = found
            else:
                ceiling = middle
                high = middle
                above = found
                weight_above = weight
        kept = kept + above
        need = need - weight_above
        count, low, high = _compact(values, weights, count, low, ceiling)
        if count == 0:
            return ceiling, kept
        if low == high:
            return low, kept + count


@helper
def _weigh(values: int, weights: int, count: int, floor: float) -> tuple[float, int]:
    """The weight and number of the values from `floor` up. Without `weights`, each weighs 1."""
    floors = splat(floor)
    total = 0.0
    found = types.int64(0)
    # Short runs in float32, added up in float64, so that a large vocabulary loses no precision.
    for start in range(0, count, 64 * LANES):
        sums = splat(0)
        for i in range(start, min(count, start + 64 * LANES), LANES):
            x = simd.load(values + 4 * i)
            found += simd.count_bits(simd.lanes_at_least(x, floors))
            if weights:
                sums = simd.where_at_least(x, floors, add(sums, simd.load(weights + 4 * i)), sums)
        total += lane_sum(simd.widen(sums))
    return total if weights else float64(found), found


@helper
def _compact(
    values: int, weights: int, count: int, low: float, ceiling: float
) -> tuple[int, float, float]:
    """Moves what is in `[low, ceiling)` to the front. Returns its number, minimum and maximum."""
    place = types.int64(0)
    least = float32(math.inf)
    most = float32(-math.inf)
    for i in range(0, count, LANES):
        x = simd.load(values + 4 * i)
        lanes = simd.lanes_at_least(x, splat(low)) & simd.lanes_below(x, splat(ceiling))
        while lanes:
            index = i + simd.lowest_bit(lanes)
            lanes = lanes & (lanes - 1)
            value = get_float(values, index)
            least, most = min(least, value), max(most, value)
            set_float(values, place, value)
            if weights:
                set_float(weights, place, get_float(weights, index))
            place += 1
    simd.store(values + 4 * place, splat(-math.inf))
    return place, least, most
