"""One pass of the output layer over a batch, a tile of tokens at a time."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.arguments import RowArguments, Settings
from .._common.group import gather
from .._common.rows import Rows
from .._log_probs import softmax
from .grads import HeadGrads
from .projection import BlockProjection, Upstream, projection_for, round_up

_CPU_TILE_BYTES, _GPU_TILE_BYTES = 80 << 20, 1 << 30
_MIN_TILE_TOKENS = 256  # with fewer, the products mostly wait for the weight to arrive


class HeadInputs(NamedTuple):
    """This rank's plain tensors that can have a gradient."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


class TiledHead:
    """Scores tiles and backpropagates them, to the weight too if `weight_grad`."""

    def __init__(
        self, inputs: HeadInputs, arguments: RowArguments, settings: Settings, weight_grad: bool
    ) -> None:
        hidden, weight, bias = inputs
        # A rank's shard of the vocabulary must meet every token, not only that rank's own.
        hidden = gather(hidden.detach(), settings.group if settings.sequence_parallel else None)
        self.inputs = HeadInputs(hidden, weight, bias)
        self.settings = settings
        self.rows = Rows.of(arguments, settings)
        cuts = cut_tokens(len(hidden), settings, weight.device, weight_grad)
        self.tiles = [slice(edges[0], edges[-1]) for edges in cuts]
        self._bounds = {edges[0]: [edge - edges[0] for edge in edges] for edges in cuts}
        self.projection = projection_for(weight, bias, settings, tallest(cuts))

    def score(self, tile: slice) -> tuple[Tensor, Tensor, Tensor]:
        """`softmax.finish` for a tile, whose logits stay in the workspace."""
        parts = gather(self._partials(tile), self.settings.group)
        return softmax.finish(parts, self.rows.tokens(tile))

    def score_all(self) -> tuple[Tensor, Tensor, Tensor]:
        """`softmax.finish` for every token, with one collective."""
        if not self.tiles:
            nothing = softmax.empty_partials(0, self.rows.scale.device)
            return softmax.finish(nothing[None], self.rows)
        parts = torch.cat([self._partials(tile) for tile in self.tiles], dim=2)
        return softmax.finish(gather(parts, self.settings.group), self.rows)

    def new_grads(self, wanted: Sequence[bool], main_grad: Tensor | None) -> HeadGrads:
        """What `backpropagate` fills, once for each tile."""
        dtype = self.inputs.weight.dtype
        # With few tokens, clearing and rounding a float32 sum would take longer than the products.
        one_term = (
            len(self.tiles) == 1
            and self.settings.order is None
            and isinstance(self.projection, BlockProjection)
            and self.projection.operand_dtype == dtype
            and dtype != torch.float16  # may underflow before the upstream gradient scales it
        )
        return HeadGrads(self.inputs, self.settings, wanted, main_grad, one_term)

    def backpropagate(
        self,
        tile: slice,
        normalizers: Tensor,
        grad_log_probs: Tensor | None,
        grad_entropy: Tensor | None,
        grads: HeadGrads,
        *,
        recompute: bool,
    ) -> None:
        """Adds a tile to `grads`. Without `recompute` it must be the tile last scored."""
        rows = self.rows.tokens(tile)
        coefficients = softmax.coefficients(normalizers, rows, grad_log_probs, grad_entropy)
        bounds = self._bounds[tile.start]
        upstream = Upstream(coefficients, grad_entropy is not None, bounds, recompute)
        out = None if grads.hidden is None else grads.hidden[tile]
        self.projection.backpropagate(self.inputs.hidden[tile], rows, upstream, grads, out)

    def _partials(self, tile: slice) -> Tensor:
        return self.projection.partials(self.inputs.hidden[tile], self.rows.tokens(tile))


def cut_tokens(
    tokens: int, settings: Settings, device: torch.device, weight_grad: bool
) -> list[list[int]]:
    """For each tile, the boundaries of its chunks. No chunk is empty."""
    if not tokens:
        return []
    order = settings.order
    multiple = 32 if device.type == "cpu" else 128
    budget = _CPU_TILE_BYTES if device.type == "cpu" else _GPU_TILE_BYTES
    most = max(_MIN_TILE_TOKENS, budget // (4 * settings.local_vocab * multiple) * multiple)
    if order is None or (order.product is not None and not weight_grad):
        # As few tiles as the budget allows, of about equal size.
        even = round_up(math.ceil(tokens / math.ceil(tokens / most)), multiple)
        step = settings.tile_tokens or even
        return [[start, min(start + step, tokens)] for start in range(0, tokens, step)]

    # Without a batch-invariant product, a row's bits depend on its tile, so each chunk is one.
    most = 0 if order.product is None else settings.tile_tokens or most
    _, first, *edges = sorted({operator.index(edge) for edge in order.chunks})
    tiles = [[0, first]]
    for edge in edges:
        if edge - tiles[-1][0] > most:
            tiles.append([tiles[-1][-1]])
        tiles[-1].append(edge)
    return tiles


def tallest(cuts: list[list[int]]) -> int:
    return max((edges[-1] - edges[0] for edges in cuts), default=0)
