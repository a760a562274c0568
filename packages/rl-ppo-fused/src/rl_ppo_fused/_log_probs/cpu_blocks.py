"""The steps of the CPU kernels, each on one block of a row.

A row is read from memory a block at a time, into a float32 buffer in the L1 cache, where all the
work on it happens. Sums are float32 within a lane of a block and float64 beyond.
"""

import math
from typing import Any

from numba import float32, float64

from .._common import simd
from .._common.arguments import ALL_IDS
from .._common.jobs import BLOCK, block_buffer
from .._common.simd import LANES, set_float, splat
from .._portable import formulas
from .._runtime.exp import exp
from .._runtime.jit import helper
from .._runtime.llvm import BFLOAT16, FLOAT32
from .._runtime.memory import copy_bytes, get_int
from .._runtime.vectors import add, fma, lane_max, lane_sum, maximum, multiply
from .softmax import LOWEST


@helper
def item_size(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 2


@helper
def cap_block(block: int, count: int, cap: float) -> float:
    """Applies the soft cap to `count` values, pads them with -inf, and returns their maximum."""
    caps = splat(cap)
    top = splat(LOWEST)
    for i in range(0, count, LANES):
        simd.store(block + 4 * i, simd.soft_cap(simd.load(block + 4 * i), caps))
    for i in range(count, count + -count % LANES):
        set_float(block, i, -math.inf)
    for i in range(0, count, LANES):
        top = maximum(simd.load(block + 4 * i), top)
    return lane_max(top)


@helper
def cap_slopes(out: int, block: int, count: int, cap: float) -> None:
    """The soft cap's derivative, from a block of capped logits."""
    inverse = float32(1) / cap
    for i in range(0, count, LANES):
        x = simd.load(block + 4 * i)
        tanh, negated = multiply(x, splat(inverse)), multiply(x, splat(-inverse))
        simd.store(out + 4 * i, fma(tanh, negated, splat(1)))


@helper
def _load(source: int, dtype: int, index: int) -> Any:
    """A vector of float32, from the values that start at `index`."""
    if dtype == FLOAT32:
        return simd.load(source + 4 * index)
    if dtype == BFLOAT16:
        return simd.load_bfloat16(source + 2 * index)
    return simd.load_float16(source + 2 * index)


@helper
def _store(target: int, dtype: int, index: int, x: Any) -> None:
    if dtype == FLOAT32:
        simd.store(target + 4 * index, x)
    elif dtype == BFLOAT16:
        simd.store_bfloat16(target + 2 * index, x)
    else:
        simd.store_float16(target + 2 * index, x)


@helper
def read_block(block: int, source: int, dtype: int, count: int, cap: float) -> float:
    """Widens and caps `count` logits into `block`, pads it with -inf, and returns their maximum."""
    top = splat(LOWEST)
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        x = _load(source, dtype, i)
        simd.store(block + 4 * i, x)
        top = maximum(x, top)
    if whole < count:
        simd.store(block + 4 * whole, splat(-math.inf))
        for i in range(whole, count):
            set_float(block, i, simd.read_element(source + item_size(dtype) * i, dtype))
        top = maximum(simd.load(block + 4 * whole), top)
    return cap_block(block, count, cap) if cap else lane_max(top)


@helper
def write_block(destination: int, dtype: int, block: int, count: int) -> None:
    """Narrows `count` values of `block` into `destination`. May overwrite `block`."""
    # The last vector of a row must not spill over its end, so such a block is narrowed in place.
    target = block if count % LANES else destination
    for i in range(0, count, LANES):
        _store(target, dtype, i, simd.load(block + 4 * i))
    if count % LANES:
        copy_bytes(destination, block, item_size(dtype) * count)


@helper
def may_keep(mask: int, count: int, target: int) -> bool:
    """False if a block surely keeps nothing, as most do under top-k or top-p."""
    found = count % LANES != 0 or 0 <= target < count
    for i in range(0, count - count % LANES, LANES):
        simd.prefetch(mask + BLOCK + i)
        found |= simd.any_kept(mask + i)
    return found


@helper
def apply_mask(block: int, mask: int, count: int, target: int) -> float:
    """Sets what is neither kept nor the target to -inf, and returns the maximum of the rest."""
    if count % LANES or 0 <= target < count:
        # The caller's mask must not be changed, or read past its end.
        copy = block_buffer()
        copy_bytes(copy, mask, count)
        if 0 <= target < count:
            simd.set_byte(copy, target, 1)
        for i in range(count, count + -count % LANES):
            simd.set_byte(copy, i, 0)
        mask = copy
    top = splat(LOWEST)
    for i in range(0, count, LANES):
        x = simd.where_kept(simd.load(block + 4 * i), mask + i)
        simd.store(block + 4 * i, x)
        top = maximum(x, top)
    return lane_max(top)


@helper
def keeps_all(masks: int, ids: int, first: int) -> bool:
    return masks == 0 and (ids == 0 or get_int(ids, first) == ALL_IDS)


@helper
def kept_from(ids: int, low: int, high: int, first_id: int) -> int:
    """The first index in `[low, high)` of the ascending `ids` that has `first_id` or more."""
    while low < high:
        middle = (low + high) >> 1
        if get_int(ids, middle) < first_id:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def gather_kept(
    block: int, source: int, dtype: int, ids: int, count: int, first_id: int, cap: float
) -> float:
    """`read_block` for the logits of `count` ids."""
    top = float32(LOWEST)
    simd.store(block + 4 * ((count - 1) & -LANES), splat(-math.inf))
    for i in range(count):
        x = simd.read_element(source + item_size(dtype) * (get_int(ids, i) - first_id), dtype)
        set_float(block, i, x)
        if x > top:
            top = x
    return cap_block(block, count, cap) if cap else top


@helper
def accumulate(
    sums: tuple[float, float, float],
    block: int,
    count: int,
    block_top: float,
    scale: float,
    upcoming: int,
    size: int,
) -> tuple[float, float, float]:
    """Adds a block to (max x, sum of e, sum of e * d), while fetching the `upcoming` logits."""
    top, mass, moment = sums
    # A new maximum: the sums so far are rescaled to it.
    if block_top > top:
        shift = (float64(top) - float64(block_top)) * scale
        factor = formulas.exp(shift)
        moment = (moment + mass * shift) * factor
        mass = mass * factor
        top = block_top
    tops = splat(top)
    scales = splat(scale)
    masses = splat(0)
    moments = splat(0)
    for i in range(0, count, LANES):
        # This loop only computes, so the next block can arrive meanwhile. A vector spans two lines.
        simd.prefetch(upcoming + size * i)
        simd.prefetch(upcoming + size * i + 64)
        d = simd.shifted(simd.load(block + 4 * i), tops, scales)
        e = exp(d)
        masses = add(masses, e)
        moments = fma(e, d, moments)
    return top, mass + lane_sum(simd.widen(masses)), moment + lane_sum(simd.widen(moments))


@helper
def add_weighted(
    out: int,
    addend: int,
    block: int,
    count: int,
    top: float,
    scale: float,
    level: float,
    slope: float,
    ahead: tuple[int, int, int, int],
) -> None:
    """`out = e * (level + slope * d) + addend`, where an `addend` of 0 stands for zeros.

    Meanwhile it fetches the next block of logits and of the gradient: `ahead` has the address and
    the item size of each.
    """
    upcoming, size, destination, out_size = ahead
    tops = splat(top)
    scales = splat(scale)
    levels = splat(level)
    slopes = splat(slope)
    for i in range(0, count, LANES):
        simd.prefetch(upcoming + size * i)
        simd.prefetch(upcoming + size * i + 64)
        simd.prefetch(destination + out_size * i)
        simd.prefetch(destination + out_size * i + 64)
        d = simd.shifted(simd.load(block + 4 * i), tops, scales)
        rest = simd.load(addend + 4 * i) if addend else splat(0)
        simd.store(out + 4 * i, fma(exp(d), fma(slopes, d, levels), rest))


@helper
def write_weighted(
    out: int, logits: int, dtype: int, top: float, scale: float, level: float, slope: float
) -> None:
    """`read_block`, `add_weighted` and `write_block` in one loop, for a whole block with no cap.

    Converting half precision then overlaps the exponentials, which use other execution units.
    """
    size = item_size(dtype)
    tops = splat(top)
    scales = splat(scale)
    levels = splat(level)
    slopes = splat(slope)
    for i in range(0, BLOCK, LANES):
        ahead = size * (BLOCK + i)
        simd.prefetch(logits + ahead)
        simd.prefetch(out + ahead)
        if dtype == FLOAT32:  # a vector spans two lines
            simd.prefetch(logits + ahead + 64)
            simd.prefetch(out + ahead + 64)
        d = simd.shifted(_load(logits, dtype, i), tops, scales)
        _store(out, dtype, i, fma(exp(d), fma(slopes, d, levels), splat(0)))
