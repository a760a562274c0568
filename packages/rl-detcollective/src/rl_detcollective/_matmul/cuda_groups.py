"""Grouped products on CUDA. The bounds stay on the device, so the host does not wait for them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._bins.formats import Bins
from .cuda import chain, of_one_dtype, terms_kernel, tile_of, tiling


@triton.jit
def groups_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, bounds: tl.tensor, groups: tl.tensor,
    columns: tl.tensor, length: tl.tensor, a_row: tl.tensor, a_k: tl.tensor, b_group: tl.tensor,
    b_k: tl.tensor, b_column: tl.tensor,
    GROUPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each group starts a new tile of rows. The grid has room for the most that this can take."""
    tiles_across = tl.cdiv(columns, COLUMNS)
    tile = tl.program_id(0) // tiles_across
    every = tl.arange(0, GROUPS)
    starts = tl.load(bounds + every, every < groups, other=0)
    tiles = tl.cdiv(tl.load(bounds + every + 1, every < groups, other=0) - starts, ROWS)
    # Each program finds its own group, since the host never reads the bounds.
    is_before = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(is_before.to(tl.int64), 0)
    if group < groups:
        top = tl.load(bounds + group) + (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS
        down = (top + tl.arange(0, ROWS))[:, None]
        left_edge = (tl.program_id(0) % tiles_across).to(tl.int64) * COLUMNS
        across = (left_edge + tl.arange(0, COLUMNS))[None, :]
        has_row, has_column = down < tl.load(bounds + group + 1), across < columns
        lefts = tl.broadcast_to(a + down * a_row, (ROWS, DEPTH))
        rights = tl.broadcast_to(b + group * b_group + across * b_column, (DEPTH, COLUMNS))
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        total = chain(total, lefts, rights, a_k, b_k, has_row, has_column, 0, length, DEPTH)
        tl.store(out + down * columns + across, total, has_row & has_column)


@triton.jit(do_not_specialize=["chunks"])
def add_groups_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, bounds: tl.tensor, chunks: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, a_row: tl.tensor, a_k: tl.tensor, b_k: tl.tensor,
    b_column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(1).to(tl.int64)
    down, across = tile_of(rows, columns, ROWS, COLUMNS)
    lefts = tl.broadcast_to(a + down * a_row, (ROWS, DEPTH))
    rights = tl.broadcast_to(b + across * b_column, (DEPTH, COLUMNS))
    first = tl.load(bounds + group * chunks)
    length = tl.load(bounds + (group + 1) * chunks) - first
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = chain(
        total, lefts, rights, a_k, b_k, down < rows, across < columns, first, length, DEPTH
    )
    at = out + (group * rows + down) * columns + across
    mask = (down < rows) & (across < columns)
    tl.store(at, tl.load(at, mask) + total, mask)


def multiply_groups(a: Tensor, b: Tensor, out: Tensor, bounds: Tensor) -> None:
    groups, inner, columns = b.shape
    a, b = of_one_dtype(a, b)
    _, tile = tiling(len(a) // groups, columns, a, 128 if len(a) > 64 * groups else 64)
    grid = ((len(a) // tile["ROWS"] + groups) * triton.cdiv(columns, tile["COLUMNS"]),)
    with torch.cuda.device_of(a):
        groups_kernel[grid](
            a, b, out, bounds, groups, columns, inner, *a.stride(), *b.stride(),
            triton.next_power_of_2(groups), **tile,
        )  # fmt: skip


def add_grouped_products(
    to: Bins | Tensor, a: Tensor, b: Tensor, bounds: Tensor, count: int
) -> None:
    rows = len(a)
    columns = b.shape[1]
    a, b = of_one_dtype(a, b)
    kernel, outputs = (add_groups_kernel, (to,)) if isinstance(to, Tensor) else (terms_kernel, to)
    grid, tile = tiling(rows, columns, a, 64)
    if kernel is terms_kernel:
        tile["a_rows"] = rows
    with torch.cuda.device_of(a):
        kernel[(*grid, count)](
            a, b, *outputs, bounds, (len(bounds) - 1) // count, rows, columns,
            *a.stride(), *b.stride(), **tile,
        )  # fmt: skip
