"""The functions of `reference` as CUDA kernels of one pass each, with the same bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import formats
from .formats import Bins

_TILE = 1024
# Enough programs to occupy a large GPU.
_PROGRAMS = 512

LOWEST = tl.constexpr(formats.LOWEST)
INFINITY_BITS = tl.constexpr(0x7FF << 52)


@triton.jit
def moved(high: tl.tensor, low: tl.tensor, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(step == 0, high, 0), tl.where(step == 0, low, tl.where(step == 1, high, 0))


@triton.jit(do_not_specialize=["count", "size"])
def add_kernel(
    windows: tl.tensor, highs: tl.tensor, lows: tl.tensor, terms: tl.tensor, starts: tl.tensor,
    count: tl.tensor, size: tl.tensor, width: tl.tensor,
    BITS: tl.constexpr, UNIT: tl.constexpr, HIGHEST: tl.constexpr,
    TERMS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program adds `TERMS` terms at a time to `BLOCK` elements."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    index = tl.load(starts + offsets // width, mask, other=0) + offsets % width
    window = tl.load(windows + index, mask, other=0).to(tl.int64)
    high = tl.load(highs + index, mask).to(tl.int64)
    low = tl.load(lows + index, mask).to(tl.int64)
    taken = tl.arange(0, TERMS).to(tl.int64)[:, None]
    while count > 0:
        present = (taken < count) & mask[None, :]
        term = tl.load(terms + taken * size + offsets[None, :], present, other=0).to(tl.float64)
        bits = term.to(tl.int64, bitcast=True)
        magnitude = bits & 0x7FFF_FFFF_FFFF_FFFF
        needed = tl.maximum((magnitude >> 52) - (1022 + UNIT), LOWEST * BITS) // BITS
        infinite = needed > HIGHEST
        new = tl.maximum(tl.max(tl.where(infinite, HIGHEST + 2, needed), 0), window)
        high, low = moved(high, low, new - window)
        window = new

        # As in `reference`: adding 1.5 * 2**52 units leaves a term's digit in the low bits.
        high_rounder = ((window[None, :] * BITS + (1075 + UNIT)) << 52) + (1 << 51)
        low_rounder = high_rounder - (BITS << 52)
        rounded = term + high_rounder.to(tl.float64, bitcast=True)
        rest = term - (rounded - high_rounder.to(tl.float64, bitcast=True))
        rest += low_rounder.to(tl.float64, bitcast=True)
        nan = magnitude > INFINITY_BITS
        up = (infinite & (nan | (bits >= 0))).to(tl.int64)
        down = (infinite & (nan | (bits < 0))).to(tl.int64)
        finite = window[None, :] <= HIGHEST
        high += tl.sum(tl.where(finite, rounded.to(tl.int64, bitcast=True) - high_rounder, up), 0)
        low += tl.sum(tl.where(finite, rest.to(tl.int64, bitcast=True) - low_rounder, down), 0)
        offsets += size.to(tl.int64) * TERMS
        count -= TERMS
    tl.store(windows + index, window, mask)
    tl.store(highs + index, high, mask)
    tl.store(lows + index, low, mask)


@triton.jit
def move_kernel(
    windows: tl.tensor, highs: tl.tensor, lows: tl.tensor, targets: tl.tensor, size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < size
    new = tl.maximum(tl.load(targets + at, mask).to(tl.int32), LOWEST)
    step = new - tl.load(windows + at, mask).to(tl.int32)
    high, low = moved(tl.load(highs + at, mask), tl.load(lows + at, mask), step)
    tl.store(windows + at, new, mask)
    tl.store(highs + at, high, mask)
    tl.store(lows + at, low, mask)


@triton.jit
def value_kernel(
    windows: tl.tensor, highs: tl.tensor, lows: tl.tensor, out: tl.tensor, size: tl.tensor,
    BITS: tl.constexpr, UNIT: tl.constexpr, HIGHEST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`out` holds the result's bits, so that every NaN is the one that the CPU writes."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < size
    window = tl.load(windows + at, mask, other=0).to(tl.int64)
    high, low = tl.load(highs + at, mask), tl.load(lows + at, mask)
    unit = ((window * BITS + (1023 + UNIT)) << 52).to(tl.float64, bitcast=True)
    total = (high.to(tl.float64) + low.to(tl.float64) * 2.0**-BITS) * unit
    total = tl.where(window > HIGHEST, tl.where(high > 0, float("inf"), float("-inf")), total)
    if out.dtype.element_ty == tl.int32:
        bits = total.to(tl.float32).to(tl.int32, bitcast=True)
        nan: tl.constexpr = 0x7FC0 << 16
    else:
        bits = total.to(tl.int64, bitcast=True)
        nan: tl.constexpr = 0x7FF8 << 48  # type: ignore[no-redef]
    bits = tl.where((window > HIGHEST) & (high > 0) & (low > 0), nan, bits)
    tl.debug_barrier()  # `out` may be `highs`
    tl.store(out + at, tl.where((window < LOWEST) | (bits << 1 == 0), 0, bits), mask)


def add(bins: Bins, terms: Tensor, starts: Tensor) -> None:
    count, runs, width = terms.shape
    size = runs * width
    # A narrow sum of many terms, such as a gain's gradient, is shared out in narrow blocks.
    block = max(
        triton.next_power_of_2(size // _PROGRAMS + 1), 4, _TILE // triton.next_power_of_2(count)
    )
    block = min(block, _TILE)
    with torch.cuda.device_of(terms):
        add_kernel[(triton.cdiv(size, block),)](
            *bins, terms, starts, count, size, width, *bins.format[1:], _TILE // block, block
        )


def move_up(bins: Bins, window: Tensor) -> None:
    with torch.cuda.device_of(window):
        move_kernel[(triton.cdiv(len(window), _TILE),)](*bins, window, len(window), _TILE)


def value(bins: Bins, out: Tensor) -> None:
    bits = out.view(torch.int32 if out.dtype == torch.float32 else torch.int64)
    with torch.cuda.device_of(out):
        value_kernel[(triton.cdiv(len(out), _TILE),)](
            *bins, bits, len(out), *bins.format[1:], _TILE
        )
