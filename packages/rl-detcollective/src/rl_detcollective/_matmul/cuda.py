"""The products on CUDA. K goes by in tiles of one size, and is never shared between programs.

Every tile has 64 rows or more, so that all shapes get the same tensor-core instructions.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .._bins.cuda import LOWEST, moved
from .._bins.formats import COMPACT, Bins

BITS, UNIT, HIGHEST = (tl.constexpr(number) for number in COMPACT[1:])
# Neighbouring programs share this many tiles of rows, which then stay in the L2 cache.
BAND = tl.constexpr(8)
BASE = tl.constexpr(2.0**COMPACT.bin_bits)
ROUNDER, ROUNDER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B40_0000)


@triton.jit
def tile_of(
    rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The indices of this program's outputs."""
    in_band = BAND * tl.cdiv(columns, COLUMNS)
    top = tl.program_id(0) // in_band * BAND
    place = tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, BAND)
    down = (top + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    across = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    return down[:, None], across[None, :]


@triton.jit
def chain(
    total: tl.tensor, a: tl.tensor, b: tl.tensor, a_k: tl.tensor, b_k: tl.tensor,
    a_mask: tl.tensor, b_mask: tl.tensor, first: tl.tensor, length: tl.tensor, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    operands = a, b, a_k, b_k, a_mask, b_mask
    return _chain(total, operands, first, length, first, length, DEPTH)


@triton.jit
def _chain(
    total: tl.tensor, operands: tl.tuple, a_first: tl.tensor, a_length: tl.tensor,
    first: tl.tensor, length: tl.tensor, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`a` has its own run of K, which may go on with zeros."""
    a, b, a_k, b_k, a_mask, b_mask = operands
    ks = tl.arange(0, DEPTH)
    a += (a_first + ks).to(tl.int64)[None, :] * a_k
    b += (first + ks).to(tl.int64)[:, None] * b_k
    for done in range(0, length, DEPTH):
        left = tl.load(a, a_mask & (ks[None, :] < a_length - done), other=0)
        right = tl.load(b, b_mask & (ks[:, None] < length - done), other=0)
        # "ieee", because the default would round float32 operands to TF32.
        total = tl.dot(left, right, total, input_precision="ieee")
        # A stride that fits 32 bits comes as such, and a tile's worth of them may not fit.
        a += DEPTH * tl.cast(a_k, tl.int64)
        b += DEPTH * tl.cast(b_k, tl.int64)
    return total


@triton.jit
def _subtree(
    operands: tl.tuple, first: tl.tensor, sizes: tl.tuple,
    LEAVES: tl.constexpr, SPAN: tl.constexpr, PARTS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`LEAVES` leaves from number `first` on, in a tree with room for `SPAN`, a power of two."""
    a_length, length, leaves_in_part = sizes
    ROWS: tl.constexpr = operands[0].shape[0]
    COLUMNS: tl.constexpr = operands[1].shape[1]
    if SPAN == 1:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for index in range(PARTS):
            run = first + index * leaves_in_part
            total = _chain(total, operands, run * a_length, a_length, run * length, length, DEPTH)
    elif LEAVES == SPAN:
        # A loop keeps one copy of the code. With a copy for each leaf, the registers spill.
        # It starts from -0, the one number that changes no bit of what is added to it.
        total = tl.full((ROWS, COLUMNS), -(2**31), tl.int32).to(tl.float32, bitcast=True)
        for half in range(2):
            start = first + half * (SPAN // 2)
            total += _subtree(operands, start, sizes, SPAN // 2, SPAN // 2, PARTS, DEPTH)
    elif LEAVES <= SPAN // 2:
        total = _subtree(operands, first, sizes, LEAVES, SPAN // 2, PARTS, DEPTH)
    else:
        HALF: tl.constexpr = SPAN // 2
        total = _subtree(operands, first, sizes, HALF, HALF, PARTS, DEPTH)
        total += _subtree(operands, first + HALF, sizes, LEAVES - HALF, HALF, PARTS, DEPTH)
    return total


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    a_row: tl.tensor, a_k: tl.tensor, b_k: tl.tensor, b_column: tl.tensor, out_row: tl.tensor,
    a_length: tl.tensor, length: tl.tensor, LEAVES: tl.constexpr, SPAN: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tile_of(rows, columns, ROWS, COLUMNS)
    lefts = tl.broadcast_to(a + down * a_row, (ROWS, DEPTH))
    rights = tl.broadcast_to(b + across * b_column, (DEPTH, COLUMNS))
    operands = lefts, rights, a_k, b_k, down < rows, across < columns
    total = _subtree(operands, 0, (a_length, length, LEAVES), LEAVES, SPAN, PARTS, DEPTH)
    tl.store(out + down * out_row + across, total, (down < rows) & (across < columns))


@triton.jit(do_not_specialize=["chunks"])
def terms_kernel(
    a: tl.tensor, b: tl.tensor, windows: tl.tensor, highs: tl.tensor, lows: tl.tensor,
    bounds: tl.tensor, chunks: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    a_row: tl.tensor, a_k: tl.tensor, b_k: tl.tensor, b_column: tl.tensor, a_rows: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The compact counts stay in registers from the first chunk to the last.

    The grid's second axis counts groups, each with its own `chunks` and its own counts. `a` may
    have more rows than the result, `a_rows` in all.
    """
    group = tl.program_id(1).to(tl.int64)
    bounds += group * chunks
    down, across = tile_of(rows, columns, ROWS, COLUMNS)
    lefts = tl.broadcast_to(a + down * a_row, (ROWS, DEPTH))
    rights = tl.broadcast_to(b + across * b_column, (DEPTH, COLUMNS))
    at = (group * rows + down) * columns + across
    mask = (down < rows) & (across < columns)
    window = tl.load(windows + at, mask, other=0).to(tl.int32)
    high, low = tl.load(highs + at, mask), tl.load(lows + at, mask)
    for chunk in range(chunks):
        first = tl.load(bounds + chunk)
        length = tl.load(bounds + chunk + 1) - first
        term = tl.zeros((ROWS, COLUMNS), tl.float32)
        term = chain(
            term, lefts, rights, a_k, b_k, down < a_rows, across < columns, first, length, DEPTH
        )

        # From here on as in `_bins.cpu_compact`, whose bits this must give.
        field = (term.to(tl.int32, bitcast=True) >> 23) & 0xFF
        needed = tl.where(field == 0xFF, HIGHEST + 2, (field - (126 + UNIT)) // BITS)
        new = tl.maximum(tl.maximum(needed, LOWEST), window)
        high, low = moved(high, low, new - window)
        window = new
        scaled = term * ((window * -BITS + (127 - UNIT)) << 23).to(tl.float32, bitcast=True)
        rounded = scaled + ROUNDER
        rest = (scaled - (rounded - ROUNDER)) * BASE + ROUNDER
        up = ((term == float("inf")) | (term != term)).to(tl.int32)
        under = ((term == float("-inf")) | (term != term)).to(tl.int32)
        high += tl.where(window > HIGHEST, up, rounded.to(tl.int32, bitcast=True) - ROUNDER_BITS)
        low += tl.where(window > HIGHEST, under, rest.to(tl.int32, bitcast=True) - ROUNDER_BITS)
    tl.store(windows + at, window, mask)
    tl.store(highs + at, high, mask)
    tl.store(lows + at, low, mask)


def multiply(a: Tensor, b: Tensor, out: Tensor, leaves: int, parts: int) -> None:
    rows, inner = a.shape
    columns = b.shape[1]
    a, b = of_one_dtype(a, b)
    length = inner // (leaves * parts)
    if a.stride(1) == b.stride(1) == 1:  # as in an input's gradient
        a = _in_aligned_runs(a, length)
    # Each level of the tree holds a tile in registers.
    grid, tile = tiling(rows, columns, a, 128 if leaves <= 2 and rows > 64 else 64)
    with torch.cuda.device_of(a):
        product_kernel[grid](
            a, b, out, rows, columns, *a.stride(), *b.stride(), out.stride(0),
            a.shape[1] // (leaves * parts), length, leaves, triton.next_power_of_2(leaves), parts,
            **tile,
        )  # fmt: skip


def add_products(bins: Bins, a: Tensor, b: Tensor, bounds: tuple[int, ...]) -> None:
    rows, columns = len(a), b.shape[1]
    a, b = of_one_dtype(a, b)
    if a.stride(0) == 1:  # as in a weight's gradient
        a = _in_aligned_runs(a.T, rows).T
    grid, tile = tiling(rows, columns, a, 64)
    with torch.cuda.device_of(a):
        terms_kernel[grid](
            a, b, *bins, _on_device(bounds, a.device), len(bounds) - 1, rows, columns,
            *a.stride(), *b.stride(), len(a), **tile,
        )  # fmt: skip


def _in_aligned_runs(x: Tensor, length: int) -> Tensor:
    """`x`, with zeros after each run of `length` columns if that is no multiple of 16.

    Triton would else load its numbers one by one, as with many a vocabulary. The product reads `x`
    once for each tile of columns, so one copy costs little. A masked load gives the same zeros.
    """
    if not (padding := -length % 16):
        return x
    return F.pad(x.detach().unflatten(1, (-1, length)), (0, padding)).flatten(1)


def of_one_dtype(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return (a, b) if a.dtype == b.dtype else (a.float(), b.float())


@functools.cache
def generation(device: torch.device) -> int:
    """8 for Ampere, 9 for Hopper, and so on. The interpreter counts as Hopper."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9


def tiling(rows: int, columns: int, a: Tensor, width: int) -> tuple[tuple[int], dict[str, Any]]:
    height = 128 if rows > 64 else 64
    depth, stages = (64 if a.itemsize == 2 else 16), 3
    if a.itemsize == 2 and generation(a.device) not in (9, 10):
        # Other tensor cores read their operands from registers, which a deeper tile would spill.
        depth, stages = 32, 4
    tile = {"ROWS": height, "COLUMNS": width, "DEPTH": depth}
    grid = (triton.cdiv(rows, height) * triton.cdiv(columns, width),)
    return grid, tile | {"num_warps": height // 16, "num_stages": stages}


@functools.lru_cache(maxsize=64)
def _on_device(bounds: tuple[int, ...], device: torch.device) -> Tensor:
    """Every weight's gradient takes the same bounds, so they are sent once."""
    return torch.tensor(bounds, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
