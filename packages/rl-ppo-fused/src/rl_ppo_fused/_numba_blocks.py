"""The steps of the CPU kernels, each on one block of a row.

A row is read from memory a block at a time, into a float32 buffer in the L1 cache, where all the
work on it happens. Sums are float32 within a lane of a block and float64 beyond.
"""

import ctypes
import math
import struct
from typing import Any

import torch
from numba import float32, float64
from numba.extending import register_jitable
from torch import Tensor

from . import _simd as simd
from ._arguments import ALL_IDS
from ._simd import BFLOAT16, FLOAT16, FLOAT32, LANES, get_int, set_float, splat
from ._softmax import LOWEST
from ._threads import run_native

BLOCK = 1024
_ELEMENTS_PER_THREAD = 1 << 16
_DTYPE_CODES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}

helper = register_jitable(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)
block_buffer = simd.stack_buffer(4 * BLOCK)


def describe(matrix: Tensor) -> tuple[Tensor, int, int]:
    """A matrix as three fields of a job: itself, the bytes between its rows and its dtype."""
    return matrix, matrix.stride(0) * matrix.itemsize, _DTYPE_CODES[matrix.dtype]


def run_job(kernel: Any, tasks: int, elements: int, *fields: Tensor | float | None) -> None:
    """Runs a kernel on a *job*: a counter of the tasks taken, then `fields`, 8 bytes each.

    A tensor is its address, `None` is 0 and a float is a double.
    """

    def word(field: Tensor | float | None) -> int:
        if isinstance(field, Tensor):
            return field.data_ptr()
        if isinstance(field, float):
            return int(struct.unpack("q", struct.pack("d", field))[0])
        return field or 0

    job = (ctypes.c_int64 * (1 + len(fields)))(0, *map(word, fields))
    threads = min(torch.get_num_threads(), tasks, elements // _ELEMENTS_PER_THREAD)
    run_native(kernel.address, ctypes.addressof(job), max(1, threads))


@helper
def item_size(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 2


@helper
def cap_block(block: int, count: int, cap: float) -> float:
    """Applies the soft cap to `count` values, pads them with -inf, and returns their maximum."""
    caps, top = splat(cap), splat(LOWEST)
    for i in range(0, count, LANES):
        simd.store(block + 4 * i, simd.soft_cap(simd.load(block + 4 * i), caps))
    for i in range(count, count + -count % LANES):
        set_float(block, i, -math.inf)
    for i in range(0, count, LANES):
        top = simd.maximum(simd.load(block + 4 * i), top)
    return simd.lane_max(top)


@helper
def cap_slopes(out: int, block: int, count: int, cap: float) -> None:
    """The soft cap's derivative, from a block of capped logits."""
    inverse = float32(1) / cap
    for i in range(0, count, LANES):
        x = simd.load(block + 4 * i)
        tanh, negated = simd.multiply(x, splat(inverse)), simd.multiply(x, splat(-inverse))
        simd.store(out + 4 * i, simd.fma(tanh, negated, splat(1)))


@helper
def read_block(block: int, source: int, dtype: int, count: int, cap: float) -> float:
    """Widens and caps `count` logits into `block`, pads it with -inf, and returns their maximum."""
    top = splat(LOWEST)
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        if dtype == FLOAT32:
            x = simd.load(source + 4 * i)
        elif dtype == BFLOAT16:
            x = simd.load_bfloat16(source + 2 * i)
        else:
            x = simd.load_float16(source + 2 * i)
        simd.store(block + 4 * i, x)
        top = simd.maximum(x, top)
    if whole < count:
        simd.store(block + 4 * whole, splat(-math.inf))
        for i in range(whole, count):
            set_float(block, i, simd.read_element(source + item_size(dtype) * i, dtype))
        top = simd.maximum(simd.load(block + 4 * whole), top)
    return cap_block(block, count, cap) if cap else simd.lane_max(top)


@helper
def write_block(destination: int, dtype: int, block: int, count: int) -> None:
    """Narrows `count` values of `block` into `destination`. May overwrite `block`."""
    # The last vector of a row must not spill over its end, so such a block is narrowed in place.
    target = block if count % LANES else destination
    for i in range(0, count, LANES):
        x = simd.load(block + 4 * i)
        if dtype == FLOAT32:
            simd.store(target + 4 * i, x)
        elif dtype == BFLOAT16:
            simd.store_bfloat16(target + 2 * i, x)
        else:
            simd.store_float16(target + 2 * i, x)
    if count % LANES:
        simd.copy_bytes(destination, block, item_size(dtype) * count)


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
        copy = block_buffer()
        simd.copy_bytes(copy, mask, count)
        if 0 <= target < count:
            simd.set_byte(copy + target, 1)
        for i in range(count, count + -count % LANES):
            simd.set_byte(copy + i, 0)
        mask = copy
    top = splat(LOWEST)
    for i in range(0, count, LANES):
        x = simd.where_kept(simd.load(block + 4 * i), mask + i)
        simd.store(block + 4 * i, x)
        top = simd.maximum(x, top)
    return simd.lane_max(top)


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
    if block_top > top:
        shift = (float64(top) - float64(block_top)) * scale
        factor = math.exp(shift)
        top, mass, moment = block_top, mass * factor, (moment + mass * shift) * factor
    tops, scales, masses, moments = splat(top), splat(scale), splat(0), splat(0)
    for i in range(0, count, LANES):
        simd.prefetch(upcoming + size * i)
        simd.prefetch(upcoming + size * i + 64)
        d = simd.shifted(simd.load(block + 4 * i), tops, scales)
        e = simd.exp(d)
        masses = simd.add(masses, e)
        moments = simd.fma(e, d, moments)
    return top, mass + simd.lane_sum(masses), moment + simd.lane_sum(moments)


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
    tops, scales, levels, slopes = splat(top), splat(scale), splat(level), splat(slope)
    for i in range(0, count, LANES):
        simd.prefetch(upcoming + size * i)
        simd.prefetch(upcoming + size * i + 64)
        simd.prefetch(destination + out_size * i)
        simd.prefetch(destination + out_size * i + 64)
        d = simd.shifted(simd.load(block + 4 * i), tops, scales)
        rest = simd.load(addend + 4 * i) if addend else splat(0)
        simd.store(out + 4 * i, simd.fma(simd.exp(d), simd.fma(slopes, d, levels), rest))
