"""The back end that runs everywhere: SDPA on views of the packed tensors, tile by tile."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _sdpa_exact
from ._backend import ExactBackend, Queries, Side
from ._exchange import row_index
from ._layout import Layout
from ._plan import Plan, Run, Span
from ._sdpa_kernels import LINE, BalancedCpu, Mask, Portable
from ._tiles import Masks, Shape, cut, shape_of

# Up to this many scores, gathering equal tiles into one call is cheaper than a call for each.
SMALL_TILE = 48 * 48
# The most queries in such a batch, so that it stays in cache.
BATCH_ROWS = 512
# Past this length the CPU kernel skips a plain causal mask well by itself, as others always do.
LONG_SAMPLE = 3072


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
        self, side: Side, k: Tensor, v: Tensor, layout: Layout, scale: float, chunk: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        return _sdpa_exact.backward(side, layout, scale, chunk)


def _aligned_like_a_copy(x: Tensor) -> Tensor:
    """`x` itself if its rows sit in their cache lines as a copy's would, and otherwise a copy.

    BLAS rounds according to alignment, and a view must give the bits of a copy.
    """
    _, heads, head_dim = x.shape
    offsets = x.storage_offset(), x.stride(0) - heads * head_dim, x.stride(1) - head_dim
    if all(offset % LINE == 0 for offset in offsets):
        return x
    return x.clone(memory_format=torch.contiguous_format)


class _Views:
    """One or two equally long runs as a view, `[runs, heads, tokens, ...]`."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._count, self._length = len(runs), runs[0].length
        self._row, self._gap = runs[0].row, runs[-1].row - runs[0].row

    def take(self, x: Tensor) -> Tensor:
        token, head, *rest = x.stride()
        return x.as_strided(
            (self._count, x.shape[1], self._length, *x.shape[2:]),
            (self._gap * token, head, token, *rest),
            x.storage_offset() + self._row * token,
        )

    def put(self, x: Tensor, tile: Tensor) -> None:
        self.take(x).copy_(tile)

    def add(self, x: Tensor, tile: Tensor) -> None:
        self.take(x).add_(tile)


class _Gathered:
    """Any number of equally long runs, copied to `[runs, heads, tokens, ...]`."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        self._rows, self._count = row_index(runs, device), len(runs)

    def take(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._rows).unflatten(0, (self._count, -1)).transpose(1, 2)

    def put(self, x: Tensor, tile: Tensor) -> None:
        x.index_copy_(0, self._rows, tile.transpose(1, 2).flatten(0, 1).to(x.dtype))

    def add(self, x: Tensor, tile: Tensor) -> None:
        x.index_add_(0, self._rows, tile.transpose(1, 2).flatten(0, 1).to(x.dtype))


class _Call(NamedTuple):
    queries: _Views | _Gathered
    keys: _Views | _Gathered
    mask: Mask


def _batches(tiles: list[Span], size: int) -> Iterator[list[Span]]:
    """Up to `size` tiles at a time, whose keys lie one after another and so never overlap."""
    batch: list[Span] = []
    for tile in tiles:
        if batch and (len(batch) == size or tile.keys.row < batch[-1].keys.rows.stop):
            yield batch
            batch = []
        batch.append(tile)
    yield batch


def _schedule(plan: Plan, dtype: torch.dtype, device: torch.device, fused: bool) -> list[_Call]:
    """A kernel that is not `fused` stores its scores, so it gets nothing but narrow bands."""
    tiles: dict[Shape, list[Span]] = defaultdict(list)
    for span in plan.spans:
        long = device.type != "cpu" or span.queries.length > LONG_SAMPLE
        whole = fused and long and shape_of(span).is_triangle(plan)
        for tile in [span] if whole else cut(span, plan, even_if_open=not fused):
            tiles[shape_of(tile)].append(tile)
    masks = Masks(list(tiles), plan, dtype, device)
    calls = []
    for shape, alike in tiles.items():
        mask = masks.of(shape, shape.queries)
        small = shape.queries * shape.keys <= SMALL_TILE
        # Any two tiles of one shape are a batch with some stride, so pairs need no copy.
        for batch in _batches(alike, max(2, BATCH_ROWS // shape.queries) if small else 2):
            queries, keys = zip(*batch, strict=True)
            if len(batch) <= 2:
                calls.append(_Call(_Views(queries), _Views(keys), mask))
            else:
                calls.append(_Call(_Gathered(queries, device), _Gathered(keys, device), mask))
    return calls


def _choose_kernel(q: Tensor) -> tuple[type[BalancedCpu] | type[Portable], torch.dtype]:
    """The tile kernel and the dtype it computes in."""
    if q.device.type != "cpu":
        return Portable, q.dtype
    # Without matrix instructions for half precision, float32 is several times faster.
    return BalancedCpu, torch.promote_types(q.dtype, torch.float32)


class _TiledSdpa(torch.autograd.Function):
    """One node for all tiles: under plain autograd each slice would get a full-size gradient."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        kernel, dtype = _choose_kernel(q)
        setting = dtype, q.device, kernel.is_fused(q)
        calls = plan.memo(("sdpa", *setting), lambda: _schedule(plan, *setting))
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=dtype)
        wide_k, wide_v = k.to(dtype), v.to(dtype)
        with torch.autocast(q.device.type, enabled=False):
            for queries, keys, mask in calls:
                tile, tile_lse = kernel.forward(
                    queries.take(q).to(dtype), keys.take(wide_k), keys.take(wide_v), mask, scale
                )
                queries.put(out, tile)
                queries.put(lse, tile_lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.calls, ctx.scale = calls, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        kernel, dtype = _choose_kernel(q)
        of_queries = q, out, d_out.contiguous(), lse
        wide_k, wide_v = k.to(dtype), v.to(dtype)
        dq = q.new_empty(q.shape)
        total = torch.promote_types(dtype, torch.float32)
        dk, dv = (k.new_zeros(k.shape, dtype=total) for _ in range(2))
        with torch.autocast(q.device.type, enabled=False):
            for queries, keys, mask in ctx.calls:
                tiles = Queries(*(queries.take(x).to(dtype) for x in of_queries))
                tile_dq, tile_dk, tile_dv = kernel.backward(
                    tiles, keys.take(wide_k), keys.take(wide_v), mask, ctx.scale
                )
                queries.put(dq, tile_dq)
                keys.add(dk, tile_dk)
                keys.add(dv, tile_dv)
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None
