"""What the recurrent Triton kernels are made of. They take the CPU's steps, in its order."""

# Triton builds a tuple by adding to an empty one, and takes no annotation for that.
# mypy: disable-error-code="assignment"

from typing import Any

import torch
import triton
import triton.language as tl

from . import segments

START = tl.constexpr(segments.START)
COUNT = tl.constexpr(segments.COUNT)
SOURCE = tl.constexpr(segments.SOURCE)
PARENT = tl.constexpr(segments.PARENT)
FIRST_CHILD = tl.constexpr(segments.FIRST_CHILD)
NEXT_SIBLING = tl.constexpr(segments.NEXT_SIBLING)
CONTINUED = tl.constexpr(segments.CONTINUED)
_FIELD_COUNT = tl.constexpr(len(segments.FIELDS))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            # The compiler might fuse a product into a sum for one of a thread's elements only.
            kernel[grid](*arguments, **constants, enable_fp_fusion=False)


@triton.jit
def field(table: tl.tensor, segment: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """Of segment -1, every field is -1."""
    return tl.load(table + segment * _FIELD_COUNT + FIELD, segment >= 0, other=-1).to(tl.int64)


@triton.jit
def tree_segments(bounds: tl.tensor) -> tuple:
    """The root and the end of the tree that is this program's first number."""
    tree = tl.program_id(0)
    return tl.load(bounds + tree).to(tl.int64), tl.load(bounds + tree + 1).to(tl.int64)


@triton.jit
def load_tiles(address: tl.tensor, step: tl.tensor, mask: tl.tensor, TILES: tl.constexpr) -> tuple:
    """A tuple of tiles that lie `step` apart. Triton keeps those in registers."""
    tiles = ()
    for index in tl.static_range(TILES):
        tiles += (tl.load(address + index * step, mask, other=0.0),)
    return tiles


@triton.jit
def store_tiles(
    address: tl.tensor, step: tl.tensor, mask: tl.tensor, tiles: tl.tuple, TILES: tl.constexpr
) -> None:
    for index in tl.static_range(TILES):
        tl.store(address + index * step, tiles[index], mask)
    tl.debug_barrier()  # a later segment may read them with other threads


@triton.jit
def add_children(
    table: tl.tensor, segment: tl.tensor, address: tl.tensor, size: tl.tensor, step: tl.tensor,
    mask: tl.tensor, TILES: tl.constexpr,
) -> tuple:  # fmt: skip
    """The sum, in their order, of the tiles that a segment's children left `size` apart."""
    total = load_tiles(address, step, mask & (segment < 0), TILES)
    child = field(table, segment, FIRST_CHILD)
    while child >= 0:
        tiles = load_tiles(address + child * size, step, mask, TILES)
        added = ()
        for index in tl.static_range(TILES):
            added += (total[index] + tiles[index],)
        total = added
        child = field(table, child, NEXT_SIBLING)
    return total
