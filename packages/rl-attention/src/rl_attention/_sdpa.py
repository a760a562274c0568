"""The back end that runs everywhere: SDPA on views of the packed tensors, tile by tile."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _sdpa_exact
from ._backend import ExactBackend, Side
from ._exchange import row_index
from ._plan import Plan, Run, Span
from ._sdpa_kernels import LINE, FusedCpu, Mask, Portable
from ._tiles import Masks, Shape, cut, shape_of

# Up to this many scores, gathering equal tiles into one call is cheaper than a call for each.
SMALL_TILE = 48 * 48
# The most queries in such a batch, so that it stays in cache.
BATCH_ROWS = 512


class SdpaBackend(ExactBackend):
    name = "sdpa"
    takes_strided = True

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        return _TiledSdpa.apply(*map(_aligned_like_a_copy, (q, k, v)), plan, scale)

    def exact_refusal(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else "it fixes the order of its sums on the CPU only"

    def exact_forward(
        self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, chunk: int
    ) -> tuple[Tensor, Tensor]:
        return _sdpa_exact.forward(q, k, v, plan, scale, chunk)

    def exact_backward(
        self, own_queries: Side, own_keys: Side, scale: float, chunk: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        return _sdpa_exact.backward(own_queries, own_keys, scale, chunk)


def _aligned_like_a_copy(x: Tensor) -> Tensor:
    """`x` itself if its rows sit in their cache lines as a copy's would, and otherwise a copy.

    BLAS rounds according to alignment, and a view must give the bits of a copy.
    """
    _, heads, head_dim = x.shape
    offsets = x.storage_offset(), x.stride(0) - heads * head_dim, x.stride(1) - head_dim
    if all(offset % LINE == 0 for offset in offsets):
        return x
    return x.clone(memory_format=torch.contiguous_format)


class _OneTile:
    """A run's rows as a view, `[groups, heads in a group, tokens, ...]`.

    Making each group a batch entry, with its keys broadcast, gives the CPU backward a task for
    every query head instead of one for every group.
    """

    def __init__(self, run: Run) -> None:
        self._row, self._length = run.row, run.length

    def take(self, x: Tensor, heads: int) -> Tensor:
        """`x` is `[tokens, groups, 1 or heads, ...]`."""
        token, group, head, *rest = x.stride()
        return x.as_strided(
            (x.shape[1], heads, self._length, *x.shape[3:]),
            (group, head if x.shape[2] == heads else 0, token, *rest),
            x.storage_offset() + self._row * token,
        )

    def put(self, x: Tensor, tile: Tensor) -> None:
        self.take(x, x.shape[2]).copy_(tile)

    def add(self, x: Tensor, tile: Tensor) -> None:
        self.take(x, 1).add_(tile if tile.shape[1] == 1 else tile.sum(1, keepdim=True))


class _ManyTiles:
    """The rows of equally long runs, gathered as `[runs, heads, tokens, ...]`."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        self._rows, self._count = row_index(runs, device), len(runs)

    def take(self, x: Tensor, heads: int) -> Tensor:
        rows = x.flatten(1, 2).index_select(0, self._rows)
        return rows.unflatten(0, (self._count, -1)).transpose(1, 2)

    def put(self, x: Tensor, tile: Tensor) -> None:
        x.flatten(1, 2).index_copy_(0, self._rows, self._as_rows(tile, x.dtype))

    def add(self, x: Tensor, tile: Tensor) -> None:
        x.flatten(1, 2).index_add_(0, self._rows, self._as_rows(tile, x.dtype))

    @staticmethod
    def _as_rows(tile: Tensor, dtype: torch.dtype) -> Tensor:
        return tile.transpose(1, 2).flatten(0, 1).to(dtype)


class _Call(NamedTuple):
    queries: _OneTile | _ManyTiles
    keys: _OneTile | _ManyTiles
    mask: Mask


def _schedule(plan: Plan, dtype: torch.dtype, device: torch.device) -> list[_Call]:
    tiles: dict[Shape, list[Span]] = defaultdict(list)
    for span in plan.spans:
        # Other devices' kernels skip a plain causal mask well by themselves.
        whole = device.type != "cpu" and shape_of(span).is_triangle(plan)
        for tile in [span] if whole else cut(span, plan):
            tiles[shape_of(tile)].append(tile)
    masks = Masks(list(tiles), plan, dtype, device)
    calls = []
    for shape, alike in tiles.items():
        mask = masks.of(shape, shape.queries)
        size = (
            max(1, BATCH_ROWS // shape.queries) if shape.queries * shape.keys <= SMALL_TILE else 1
        )
        for first in range(0, len(alike), size):
            queries, keys = zip(*alike[first : first + size], strict=True)
            if len(queries) == 1:
                calls.append(_Call(_OneTile(queries[0]), _OneTile(keys[0]), mask))
            else:
                calls.append(_Call(_ManyTiles(queries, device), _ManyTiles(keys, device), mask))
    return calls


def _choose_kernel(q: Tensor) -> tuple[type[FusedCpu] | type[Portable], torch.dtype]:
    """The tile kernel and the dtype it computes in."""
    if q.device.type != "cpu":
        return Portable, q.dtype
    # Without matrix instructions for half precision, float32 is several times faster.
    return FusedCpu, torch.promote_types(q.dtype, torch.float32)


class _TiledSdpa(torch.autograd.Function):
    """One node for all tiles: under plain autograd each slice would get a full-size gradient."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        kernel, dtype = _choose_kernel(q)
        calls = plan.memo(("sdpa", dtype, q.device), lambda: _schedule(plan, dtype, q.device))
        groups, heads = k.shape[1], q.shape[1] // k.shape[1]
        out = q.new_empty(q.shape)
        lse = q.new_empty((len(q), groups, heads), dtype=dtype)
        grouped_out = out.unflatten(1, (groups, -1))
        wide_q, wide_k, wide_v = (x.to(dtype).unflatten(1, (groups, -1)) for x in (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            for queries, keys, mask in calls:
                tile_k, tile_v = keys.take(wide_k, heads), keys.take(wide_v, heads)
                tile, tile_lse = kernel.forward(
                    queries.take(wide_q, heads), tile_k, tile_v, mask, scale
                )
                queries.put(grouped_out, tile)
                queries.put(lse, tile_lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.calls, ctx.scale = calls, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        kernel, dtype = _choose_kernel(q)
        groups, heads = lse.shape[1:]
        *of_queries, wide_k, wide_v = (
            x.to(dtype).unflatten(1, (groups, -1)) for x in (q, out, d_out.contiguous(), k, v)
        )
        dq = q.new_empty(of_queries[0].shape)
        total = torch.promote_types(dtype, torch.float32)
        dk, dv = (k.new_zeros(wide_k.shape, dtype=total) for _ in range(2))
        with torch.autocast(q.device.type, enabled=False):
            for queries, keys, mask in ctx.calls:
                tile_dq, tile_dk, tile_dv = kernel.backward(
                    *(queries.take(x, heads) for x in (*of_queries, lse)),
                    keys.take(wide_k, heads),
                    keys.take(wide_v, heads),
                    mask,
                    ctx.scale,
                )
                queries.put(dq, tile_dq)
                keys.add(dk, tile_dk)
                keys.add(dv, tile_dv)
        return (
            dq.view(q.shape),
            dk.view(k.shape).to(k.dtype),
            dv.view(v.shape).to(v.dtype),
            None,
            None,
        )
