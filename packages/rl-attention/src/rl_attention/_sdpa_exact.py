"""Exact mode on SDPA's CPU kernel.

Tiles are cut by position alone, and their results are added in position order. That leaves the
matrix products inside the kernel, whose bits depend on three more things, all pinned here:

- Alignment. Rows are copied to whole cache lines. Queries are padded to a multiple of a line's
  floats, which aligns each thread's scratch space in the kernel too.
- Row strides. Each key-value group is stored by itself, so strides ignore how many there are.
- BLAS's own threads. It uses none inside a parallel region, so a call never has only one task:
  each query head is a task, and a lone head is computed twice.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._backend import Queries, Side
from ._layout import Layout
from ._partials import Round, chunks, rounds
from ._plan import Plan, Run, Span
from ._sdpa_kernels import LINE, FusedCpu, Mask
from ._tiles import Masks, cut, shape_of


class _Call(NamedTuple):
    queries: Run
    keys: Run
    mask: Mask


def forward(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, chunk: int
) -> tuple[Tensor, Tensor]:
    groups = k.shape[1]
    k, v = (_by_group(x, groups) for x in (k, v))
    out, lse = q.new_empty(q.shape), k.new_empty(q.shape[:2])
    calls = plan.memo(("exact", chunk, lse.dtype), lambda: _forward_calls(plan, chunk, lse.dtype))
    for queries, keys, mask in calls:
        tile_q = _query_tile(q[queries.rows], groups)
        tile_k, tile_v = (_key_tile(x, keys, tile_q) for x in (k, v))
        tiles = FusedCpu.forward(tile_q, tile_k, tile_v, mask, scale)
        for result, tile in zip((out, lse), tiles, strict=True):
            target = _grouped(result[queries.rows], groups)
            target.copy_(_unpadded(tile, target))
    return out, lse


def backward(side: Side, layout: Layout, scale: float, chunk: int) -> tuple[Tensor, Tensor, Tensor]:
    q, (_, groups, head_dim) = side.queries.q, side.k.shape
    k, v = (_by_group(x, groups) for x in (side.k, side.v))
    dq, dkv = k.new_zeros(q.shape), k.new_zeros(len(q), 2, groups, head_dim)
    schedule = side.plan.memo(
        ("exact backward", chunk, k.dtype),
        lambda: _backward_calls(side.plan, layout, chunk, k.dtype),
    )
    for round_, calls in schedule:
        partials = k.new_zeros(round_.rows, 2, groups, head_dim)
        for (queries, keys, mask), partial_rows in calls:
            tiles = Queries(*(_query_tile(x[queries.rows], groups) for x in side.queries))
            tile_k, tile_v = (_key_tile(x, keys, tiles.q) for x in (k, v))
            tile_dq, *tile_dkv = FusedCpu.backward(tiles, tile_k, tile_v, mask, scale)
            target = _grouped(dq[queries.rows], groups)
            target.add_(_unpadded(tile_dq, target))
            for target, tile in zip(partials[partial_rows].unbind(1), tile_dkv, strict=True):
                # Head by head, since `Tensor.sum` picks its order from the whole shape.
                for head in tile[:groups, ..., :head_dim].unbind(1):
                    target.add_(head.transpose(0, 1))
        round_.add_to(dkv, partials)
    return dq.to(q.dtype), dkv[:, 0].to(q.dtype), dkv[:, 1].to(q.dtype)


def _with_masks(tiles: list[Span], plan: Plan, dtype: torch.dtype) -> list[_Call]:
    shapes = [shape_of(tile) for tile in tiles]
    masks = Masks(shapes, plan, dtype, torch.device("cpu"))
    return [
        _Call(*tile, masks.of(shape, _whole_lines(shape.queries)))
        for tile, shape in zip(tiles, shapes, strict=True)
    ]


def _forward_calls(plan: Plan, chunk: int, dtype: torch.dtype) -> list[_Call]:
    blocks = (Span(block, keys) for run, keys in plan.spans for block in chunks(run, chunk))
    return _with_masks([tile for block in blocks for tile in cut(block, plan)], plan, dtype)


def _backward_calls(
    plan: Plan, layout: Layout, chunk: int, dtype: torch.dtype
) -> list[tuple[Round, list[tuple[_Call, slice]]]]:
    """Each round's tiles, with the rows of its buffer of partials that they add to."""
    fetched = {block: keys for run, keys in plan.spans for block in chunks(run, chunk)}
    schedule = []
    for round_ in rounds(layout, plan, chunk):
        tiles, rows = [], []
        for block, partial in round_.spans:
            for tile in cut(Span(block, fetched[block].clip(partial.start, partial.stop)), plan):
                tiles.append(tile)
                rows.append(partial.clip(tile.keys.start, tile.keys.stop).rows)
        schedule.append((round_, list(zip(_with_masks(tiles, plan, dtype), rows, strict=True))))
    return schedule


def _whole_lines(floats: int) -> int:
    return floats + -floats % LINE


def _grouped(x: Tensor, groups: int) -> Tensor:
    """`[tokens, heads, ...]` viewed as `[groups, tokens, heads in a group, ...]`."""
    return x.unflatten(1, (groups, x.shape[1] // groups)).transpose(0, 1)


def _by_group(x: Tensor, groups: int) -> Tensor:
    """A fresh copy of `_grouped(x)` in at least float32, tokens and rows padded to whole lines."""
    source = _grouped(x, groups)
    shape = (groups, _whole_lines(len(x)), source.shape[2], *map(_whole_lines, x.shape[2:]))
    allocate = x.new_empty if shape == source.shape else x.new_zeros
    copy = allocate(shape, dtype=torch.promote_types(x.dtype, torch.float32))
    copy[tuple(map(slice, source.shape))] = source
    return copy


def _query_tile(rows: Tensor, groups: int) -> Tensor:
    tile = _by_group(rows, groups).transpose(1, 2)
    if rows.shape[1] == 1 and torch.get_num_threads() > 1:
        return tile.expand(2, *tile.shape[1:])
    return tile


def _key_tile(x: Tensor, run: Run, queries: Tensor) -> Tensor:
    return x[:, run.rows].transpose(1, 2).expand(*queries.shape[:2], -1, -1)


def _unpadded(tile: Tensor, target: Tensor) -> Tensor:
    return tile.transpose(1, 2)[tuple(map(slice, target.shape))]
