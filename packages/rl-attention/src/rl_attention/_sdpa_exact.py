"""Exact mode on SDPA's CPU kernel.

Tiles are cut by position alone, and their results are added in position order. That leaves the
matrix products inside the kernel, whose bits depend on three more things, all pinned here:

- Alignment. Rows are copied to whole cache lines. Queries are padded to a multiple of a line's
  floats, which aligns each thread's scratch space in the kernel too.
- Row strides. Each key-value group is stored by itself, so strides ignore how many there are.
- BLAS's own threads. It uses none inside a parallel region, so a call never has only one task.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._backend import Side
from ._plan import Plan, Run, Span
from ._sdpa_kernels import LINE, FusedCpu, Mask
from ._tiles import Masks, cut, shape_of


class _Call(NamedTuple):
    """One tile, and where its results go: None for those that another rank computes too."""

    tile: Span
    mask: Mask
    own_queries: slice | None
    own_keys: slice | None


def forward(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, chunk: int
) -> tuple[Tensor, Tensor]:
    groups, head_dim = k.shape[1:]
    wide_q, wide_k, wide_v = (_by_group(x, groups) for x in (q, k, v))
    out, lse = q.new_empty(q.shape), wide_q.new_empty(q.shape[:2])
    calls = plan.memo(("exact forward", chunk, lse.dtype), lambda: _bands(plan, chunk, lse.dtype))
    for (queries, keys), mask, _, _ in calls:
        tile_q = _query_tile(wide_q, queries)
        tile_k, tile_v = (_key_tile(x, keys, tile_q) for x in (wide_k, wide_v))
        tile, tile_lse = FusedCpu.forward(tile_q, tile_k, tile_v, mask, scale)
        _grouped(out[queries.rows], groups).copy_(_unpadded(tile, wide_q, queries)[..., :head_dim])
        _grouped(lse[queries.rows], groups).copy_(_unpadded(tile_lse, wide_q, queries))
    return out, lse


def backward(
    own_queries: Side, own_keys: Side, scale: float, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    # What was fetched includes this rank's own rows, so those two buffers serve every tile.
    (q, out, d_out, lse), k, v = own_keys.queries, own_queries.k, own_queries.v
    groups = k.shape[1]
    wide_k, wide_v, *of_queries = (_by_group(x, groups) for x in (k, v, q, out, d_out))
    of_queries.append(_grouped(lse, groups))
    _, _, heads, width = of_queries[0].shape
    dq, dk, dv = (wide_k.new_zeros(groups, len(own_keys.k), heads, width) for _ in range(3))
    calls = own_queries.plan.memo(
        ("exact backward", chunk, lse.dtype),
        lambda: _squares(own_queries.plan, own_keys.plan, chunk, lse.dtype),
    )
    for (queries, keys), mask, query_rows, key_rows in calls:
        tile_q, tile_out, tile_d_out, tile_lse = (_query_tile(x, queries) for x in of_queries)
        tile_k, tile_v = (_key_tile(x, keys, tile_q) for x in (wide_k, wide_v))
        tile_dq, tile_dk, tile_dv = FusedCpu.backward(
            tile_q, tile_out, tile_d_out, tile_lse, tile_k, tile_v, mask, scale
        )
        if query_rows is not None:
            dq[:, query_rows].add_(_unpadded(tile_dq, dq, queries))
        if key_rows is not None:
            dk[:, key_rows].add_(_unpadded(tile_dk, dk, keys))
            dv[:, key_rows].add_(_unpadded(tile_dv, dv, keys))
    return (
        _by_token(dq, own_queries.queries.q),
        _by_token(_sum_heads(dk), own_keys.k),
        _by_token(_sum_heads(dv), own_keys.v),
    )


def _chunks(run: Run, chunk: int) -> Iterator[Run]:
    return (run.clip(start, start + chunk) for start in range(run.start, run.stop, chunk))


def _masks(tiles: Sequence[Span], plan: Plan, dtype: torch.dtype) -> list[Mask]:
    shapes = [shape_of(tile) for tile in tiles]
    masks = Masks(shapes, plan, dtype, torch.device("cpu"))
    return [masks.of(shape, shape.queries + -shape.queries % LINE) for shape in shapes]


def _bands(plan: Plan, chunk: int, dtype: torch.dtype) -> list[_Call]:
    """The forward pass: each chunk of queries against all the keys that it sees."""
    tiles = [
        tile
        for queries, keys in plan.spans
        for block in _chunks(queries, chunk)
        for tile in cut(Span(block, keys), plan)
    ]
    masks = _masks(tiles, plan, dtype)
    return [_Call(tile, mask, None, None) for tile, mask in zip(tiles, masks, strict=True)]


def _squares(query_plan: Plan, key_plan: Plan, chunk: int, dtype: torch.dtype) -> list[_Call]:
    """The backward pass: each pair of chunks of which this rank owns either, in position order."""

    def index(runs: Iterator[Run]) -> dict[tuple[int, int], Run]:
        return {(c.sample, c.start): c for run in runs for c in _chunks(run, chunk)}

    def own_rows(run: Run) -> slice | None:
        block = own.get((run.sample, run.start // chunk * chunk))
        return None if block is None else block.clip(run.start, run.stop).rows

    own = index(span.queries for span in query_plan.spans)
    fetched_keys = index(span.keys for span in query_plan.spans)
    fetched_queries = index(span.queries for span in key_plan.spans)
    pairs = {
        (queries.sample, query_start, key_start)
        for queries, keys in (*query_plan.spans, *key_plan.spans)
        for query_start in range(queries.start, queries.stop, chunk)
        for key_start in range(
            max(keys.start, (query_start - query_plan.before) // chunk * chunk),
            min(keys.stop, query_start + chunk + query_plan.after),
            chunk,
        )
    }
    tiles = [
        tile
        for sample, query_start, key_start in sorted(pairs)
        for tile in cut(
            Span(fetched_queries[sample, query_start], fetched_keys[sample, key_start]), query_plan
        )
    ]
    return [
        _Call(tile, mask, own_rows(tile.queries), own_rows(tile.keys))
        for tile, mask in zip(tiles, _masks(tiles, query_plan, dtype), strict=True)
    ]


def _grouped(x: Tensor, groups: int) -> Tensor:
    """`[tokens, heads, ...]` viewed as `[groups, tokens, heads in a group, ...]`."""
    return x.unflatten(1, (groups, x.shape[1] // groups)).transpose(0, 1)


def _by_group(x: Tensor, groups: int) -> Tensor:
    """A fresh, dense copy of `_grouped(x)` in at least float32, each row padded to whole lines."""
    source, head_dim = _grouped(x, groups), x.shape[-1]
    dtype = torch.promote_types(x.dtype, torch.float32)
    copy = x.new_empty((*source.shape[:-1], head_dim + -head_dim % LINE), dtype=dtype)
    copy[..., :head_dim] = source
    copy[..., head_dim:] = 0
    return copy


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    """The inverse of `_by_group`."""
    result = like.new_empty(like.shape)
    _grouped(result, len(x)).copy_(x[..., : like.shape[-1]])
    return result


def _sum_heads(x: Tensor) -> Tensor:
    # `Tensor.sum` picks its order from the whole shape.
    total = x[:, :, :1]
    for head in range(1, x.shape[2]):
        total += x[:, :, head : head + 1]
    return total


def _query_tile(x: Tensor, run: Run) -> Tensor:
    tile = x[:, run.rows]
    if run.length % LINE:
        tile = F.pad(tile, (0, 0) * (x.dim() - 2) + (0, -run.length % LINE))
    if x.shape[0] * x.shape[2] == 1 and torch.get_num_threads() > 1:
        tile = tile.expand(2, *tile.shape[1:])  # a second task, for a thread that would be idle
    return tile.transpose(1, 2)


def _key_tile(x: Tensor, run: Run, queries: Tensor) -> Tensor:
    return x[:, run.rows].transpose(1, 2).expand(*queries.shape[:2], -1, -1)


def _unpadded(tile: Tensor, like: Tensor, run: Run) -> Tensor:
    return tile[: len(like), :, : run.length].transpose(1, 2)
