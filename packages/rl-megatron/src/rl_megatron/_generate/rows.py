"""A step's tokens as the layers want them, and what the layers keep between steps."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_attention import CacheStep, KVCache, StateStep, cached_attention
from rl_megatron._families.blocks.block import declared
from rl_megatron._families.blocks.declarations import KVPages
from rl_megatron._generate.pages import PAGE, pages_for
from rl_megatron._generate.prompts import image_pieces
from rl_megatron._generate.step import CacheSize, EngineStep
from rl_megatron._learner.network import Network
from rl_megatron._model.modules import run_stage
from rl_megatron._model.ops import RankOps
from rl_megatron._model.row import Row
from rl_megatron._model.row_images import ImagePiece
from rl_megatron._model.states import StateCache


def cache_shapes(network: Network) -> dict[tuple[int, int], list[KVPages]]:
    """What this rank's layers keep while decoding, by its heads here and their width."""
    shapes: dict[tuple[int, int], list[KVPages]] = {}
    for layer in (layer for stage in network.stages for layer in stage.decoder.layers):
        for pages in declared(layer.block, KVPages):
            heads = max(1, pages.kv_heads // network.ranks.tp.size())
            shapes.setdefault((heads, pages.head_dim), []).append(pages)
    return shapes


class LayerCaches:
    """The keys, values and recurrent states of this rank's layers.

    Attributes:
        spare_page: One beyond the scheduler's, for the rows that only pad a step.
    """

    def __init__(self, network: Network, size: CacheSize) -> None:
        self.spare_page = size.pages
        ranks = network.ranks
        # Blocks with equal heads share a cache. A page has the same number in all of them.
        self._caches = []
        self.places: dict[KVPages, tuple[KVCache, int]] = {}
        for shape, users in cache_shapes(network).items():
            cache = KVCache(
                len(users), size.pages + 1, PAGE, *shape, dtype=network.dtype, device=ranks.device
            )
            self._caches.append(cache)
            self.places |= {user: (cache, layer) for layer, user in enumerate(users)}
        states = list(network.binding.recurrences)
        self.states = StateCache(states, size.states, ranks.tp.size(), ranks.device)

    def tensors(self) -> list[Tensor]:
        layers = self.states.layers.values()
        return [*(cache.memory for cache in self._caches), *(x for each in layers for x in each)]

    def copy_pages(self, copies: np.ndarray) -> None:
        for cache in self._caches if len(copies) else ():
            cache.copy_pages(*copies.T.tolist())


class Rows:
    """What one forward pass reads, on the device. Filler brings `tokens` to a multiple of TP."""

    is_padded = False

    def __init__(
        self,
        network: Network,
        caches: LayerCaches,
        tokens: Tensor,
        positions: Tensor,
        cache_step: CacheStep,
        state_step: StateStep | None,
    ) -> None:
        self._network = network
        self._caches = caches
        self._tokens = tokens
        self._positions = positions
        self._cache_step = cache_step
        self._state_step = state_step
        self._hidden: dict[Any, Tensor] = {}
        self._images: list[ImagePiece] = []

    @classmethod
    def of(cls, step: EngineStep, network: Network, caches: LayerCaches) -> "Rows":
        device = network.ranks.device
        tp = network.ranks.tp.size()
        filler = np.zeros(-len(step.tokens) % tp if len(step.tokens) else tp, np.int64)
        # One copy to the device for both.
        joined = np.concatenate([step.tokens, filler, step.positions.ravel()])
        given = torch.from_numpy(joined).to(device, non_blocking=True)
        tokens, positions = given.split([len(step.tokens) + len(filler), step.positions.size])
        cache_step = CacheStep(step.page_tables, step.starts, step.counts, PAGE, device)
        state_step = None
        if network.binding.recurrences:
            state_step = StateStep(step.state_from, step.counts, step.state_to, device)
        positions = positions.view(step.positions.shape)
        rows = cls(network, caches, tokens, positions, cache_step, state_step)
        rows._images = image_pieces(step.media)
        return rows

    def input_of(self, stage: Any) -> Tensor:
        """The token ids, or where the previous stage's hidden states are to be put."""
        if stage.pre_process:
            return self._tokens
        if stage not in self._hidden:
            network = self._network
            tp = network.ranks.tp.size()
            width = network.spec.width + stage.decoder.layers[0].block.extra_inputs(tp)
            self._hidden[stage] = self._tokens.new_empty(
                len(self._tokens) // tp, width, dtype=network.dtype
            )
        return self._hidden[stage]

    def forward(self, stage: Any) -> Tensor:
        network = self._network
        tokens = self._cache_step.tokens
        states = self._state_step and self._caches.states.at(self._state_step)
        row = Row(
            network.ranks,
            tokens,
            self._attend,
            images=self._images,
            recurrence=states,
            is_padded=self.is_padded,
        )
        ops = RankOps(network.binding, row, self._positions)
        return run_stage(stage, self.input_of(stage), ops)

    def _attend(
        self, pages: KVPages, q: Tensor, k: Tensor, v: Tensor, scale: Any, sinks: Any = None
    ) -> Tensor:
        if not len(q):  # this rank is only here for the other EP ranks' tokens
            return q[:, :, : v.shape[2]]
        cache, layer = self._caches.places[pages]
        return cached_attention(q, k, v, cache, layer, self._cache_step, scale, pages.window, sinks)


class PaddedRows(Rows):
    """`size` rows at fixed addresses, which serve one step after another."""

    is_padded = True

    def __init__(self, size: int, network: Network, caches: LayerCaches) -> None:
        device = network.ranks.device
        self._most_pages = min(pages_for(network.spec.context_length), caches.spare_page)
        self._numbers = torch.zeros(2, size, dtype=torch.int64, device=device)
        step = CacheStep.refillable(size, self._most_pages, PAGE, caches.spare_page, device)
        state_step = StateStep.refillable(size, device) if network.binding.recurrences else None
        tokens, positions = self._numbers.unbind()
        super().__init__(network, caches, tokens, positions, step, state_step)

    def refill(self, step: EngineStep) -> None:
        self._set_numbers(step.tokens, step.positions)
        self._cache_step.refill(step.page_tables[:, : self._most_pages], step.starts, step.counts)
        if self._state_step is not None:
            self._state_step.refill(step.state_from, step.counts, step.state_to)

    def refill_with_padding(self) -> None:
        """Rows on which a pass changes nothing that a sequence will read, and unlike a step's."""
        numbers = np.arange(self._cache_step.tokens)[::-1] % 7 + 1
        self._set_numbers(numbers, numbers)
        self._cache_step.refill([], [], [])
        if self._state_step is not None:
            self._state_step.refill([], [], [])

    def _set_numbers(self, tokens: np.ndarray, positions: np.ndarray) -> None:
        numbers = np.zeros(self._numbers.shape, np.int64)
        numbers[:, : len(tokens)] = tokens, positions
        self._numbers.copy_(torch.from_numpy(numbers), non_blocking=True)
