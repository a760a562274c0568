"""The back end for devices that have no kernel of ours: torch's SDPA, tile by tile."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backend import Backend
from ._exchange import row_index
from ._plan import Plan, Run, Span
from ._sdpa_tiles import Masks, TileShape, cut, shape_of

# Up to this many scores, gathering equal tiles into one call is cheaper than a call for each.
SMALL_TILE = 48 * 48
# The most queries in such a batch, so that it stays in cache.
BATCH_ROWS = 512


class SdpaBackend(Backend):
    name = "sdpa"
    takes_strided = True

    def is_fused(self, q: Tensor) -> bool:
        """Whether SDPA has a kernel for `[tokens, heads, head_dim]` that stores no scores."""
        tile = q.transpose(0, 1)[None]
        call = torch.backends.cuda.SDPAParams(tile, tile, tile, None, 0.0, False, False)
        return q.is_cuda and torch.backends.cuda.can_use_efficient_attention(call)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        setting = q.dtype, q.device, self.is_fused(q)
        calls = plan.memo(("sdpa", *setting), lambda: _schedule(plan, *setting))
        return _TiledSdpa.apply(q, k, v, calls, scale)


class _EqualRuns:
    """Equally long runs, copied to and from `[runs, heads, tokens, head_dim]`."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        self._rows = row_index(runs, device)
        self._count = len(runs)

    def take(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._rows).unflatten(0, (self._count, -1)).transpose(1, 2)

    def put(self, x: Tensor, tile: Tensor) -> None:
        x.index_copy_(0, self._rows, tile.transpose(1, 2).flatten(0, 1))

    def add(self, x: Tensor, tile: Tensor) -> None:
        x.index_add_(0, self._rows, tile.transpose(1, 2).flatten(0, 1).to(x.dtype))


class _SdpaCall(NamedTuple):
    queries: _EqualRuns
    keys: _EqualRuns
    causal: bool
    mask: Tensor | None

    def take(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        return [self.queries.take(q), self.keys.take(k), self.keys.take(v)]

    def attend(self, tiles: list[Tensor], scale: float) -> Tensor:
        q, k, v = tiles
        # Fused GPU kernels need an aligned mask, which a view of the band is not.
        mask = None if self.mask is None else self.mask.clone()
        if (repeats := q.shape[1] // k.shape[1]) > 1:
            # With `enable_gqa`, float32 or a mask gets the kernel that stores every score.
            k, v = (x.repeat_interleave(repeats, 1) for x in (k, v))
        # Autocast would change the dtype here but not in the backward pass, which runs it again.
        with torch.autocast(q.device.type, enabled=False):
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal, scale=scale)


def _batches(tiles: list[Span], size: int) -> Iterator[list[Span]]:
    """Up to `size` tiles at a time, whose keys lie one after another and so never overlap."""
    batch: list[Span] = []
    for tile in tiles:
        if batch and (len(batch) == size or tile.keys.row < batch[-1].keys.rows.stop):
            yield batch
            batch = []
        batch.append(tile)
    yield batch


def _schedule(plan: Plan, dtype: torch.dtype, device: torch.device, fused: bool) -> list[_SdpaCall]:
    """The SDPA calls for a plan. An unfused kernel stores its scores, so it gets narrow bands."""
    tiles: dict[TileShape, list[Span]] = defaultdict(list)
    for span in plan.spans:
        whole = fused and shape_of(span).is_triangle(plan)
        for tile in [span] if whole else cut(span, plan, even_if_open=not fused):
            tiles[shape_of(tile)].append(tile)
    masks = Masks(list(tiles), plan, dtype, device)
    calls = []
    for shape, alike in tiles.items():
        small = shape.queries * shape.keys <= SMALL_TILE
        for batch in _batches(alike, max(1, BATCH_ROWS // shape.queries) if small else 1):
            queries, keys = zip(*batch, strict=True)
            calls.append(
                _SdpaCall(_EqualRuns(queries, device), _EqualRuns(keys, device), *masks.of(shape))
            )
    return calls


class _TiledSdpa(torch.autograd.Function):
    """One node for all tiles: under plain autograd each slice would get a full-size gradient.

    SDPA hides its log-sum-exp, so the backward pass runs each tile again.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, calls: list[_SdpaCall], scale: float
    ) -> Tensor:
        out = q.new_empty(q.shape)
        for call in calls:
            call.queries.put(out, call.attend(call.take(q, k, v), scale))
        ctx.save_for_backward(q, k, v)
        ctx.calls = calls
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        dq = q.new_empty(q.shape)
        wide = torch.promote_types(q.dtype, torch.float32)
        # Several tiles see one key, so its gradient is added up in float32 or wider.
        dk, dv = (k.new_zeros(k.shape, dtype=wide) for _ in range(2))
        for call in ctx.calls:
            tiles = [tile.requires_grad_() for tile in call.take(q, k, v)]
            with torch.enable_grad():
                out = call.attend(tiles, ctx.scale)
            tile_dq, tile_dk, tile_dv = torch.autograd.grad(out, tiles, call.queries.take(d_out))
            call.queries.put(dq, tile_dq)
            call.keys.add(dk, tile_dk)
            call.keys.add(dv, tile_dv)
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None
