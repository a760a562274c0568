"""One step of the engine, on the trainer's own layers and weights."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import rl_ppo_fused
from rl_attention import CacheStep, KVCache, cached_attention
from rl_megatron._families.blocks.block import declared
from rl_megatron._families.blocks.declarations import KVPages
from rl_megatron._generate.pages import PAGE
from rl_megatron._generate.step import NO_DRAWS, CacheSize, Draws, EngineStep
from rl_megatron._learner.network import Network
from rl_megatron._model.modules import run_stage
from rl_megatron._model.ops import RankOps
from rl_megatron._model.row import Row


def page_bytes(network: Network) -> int:
    """What a page takes on this rank."""
    shapes = _cache_shapes(network).items()
    values = 2 * PAGE * sum(len(users) * heads * head_dim for (heads, head_dim), users in shapes)
    return values * getattr(torch, network.config.dtype).itemsize


def state_bytes(network: Network) -> int:
    """What one sequence's recurrent state takes on this rank."""
    return 0


class ModelRunner:
    """Holds the KV cache, so it lives only as long as the weights stay as they are."""

    def __init__(self, network: Network, size: CacheSize, vocab_size: int) -> None:
        self._network = network
        self._vocab_size = vocab_size
        self._dtype = getattr(torch, network.config.dtype)
        # Blocks with equal heads share a cache. A page has the same number in all of them.
        self._caches = []
        self._slots: dict[KVPages, tuple[KVCache, int]] = {}
        for shape, users in _cache_shapes(network).items():
            cache = KVCache(
                len(users), size.pages, PAGE, *shape, dtype=self._dtype, device=network.ranks.device
            )
            self._caches.append(cache)
            self._slots |= {user: (cache, slot) for slot, user in enumerate(users)}
        self._kept_guess = 1 << 16

    @torch.no_grad()
    def run(self, step: EngineStep) -> Draws | None:
        """Compute the step. Only the last stage's ranks know what was drawn."""
        for cache in self._caches if len(step.page_copies) else ():
            cache.copy_pages(*step.page_copies.T.tolist())
        rows = _Rows(step, self._slots, self._network)
        hidden = self._through_stages(rows)
        if hidden is None:
            return None
        if not len(step.draw_rows):
            return NO_DRAWS
        hidden = self._network.arithmetic.gather_tokens(hidden)
        return self._draw(hidden.index_select(0, rows.drawing), step)

    def _through_stages(self, rows: "_Rows") -> Tensor | None:
        network = self._network
        ranks = network.ranks
        ops = RankOps(network.binding, Row(ranks, rows.count, rows.attend), rows.positions)
        pipeline = dist.get_process_group_ranks(ranks.pp)
        here = ranks.pp.rank()
        for stage in network.stages:
            given = rows.tokens
            if not stage.pre_process:
                extra = stage.decoder.layers[0].block.extra_inputs(ops.tp)
                shape = len(rows.tokens) // ops.tp, network.spec.width + extra
                given = torch.empty(shape, dtype=self._dtype, device=ranks.device)
                dist.recv(given, pipeline[here - 1], ranks.pp)
            hidden = run_stage(stage, given, ops)
            if stage.post_process:
                return hidden
            dist.send(hidden, pipeline[(here + 1) % len(pipeline)], ranks.pp)
        return None

    def _draw(self, hidden: Tensor, step: EngineStep) -> Draws:
        drawn = rl_ppo_fused.linear_draw(
            hidden,
            seeds=torch.from_numpy(step.seeds),
            positions=torch.from_numpy(step.draw_positions),
            temperature=_per_row(step.temperature),
            top_p=_per_row(step.top_p),
            top_k=_per_row(step.top_k),
            vocab_size=self._vocab_size,
            **self._network.head(()),
        )
        # All goes to the host in one copy, so the number of kept ids has to be guessed.
        parts = [drawn.tokens, drawn.log_probs.view(torch.int32)]
        if drawn.kept is not None:
            parts += [drawn.kept.offsets, drawn.kept.ids[: self._kept_guess]]
        ids, bits, *kept = torch.cat(parts).cpu().split([len(part) for part in parts])
        log_probs = bits.int().view(torch.float32).numpy()
        if drawn.kept is None:
            return Draws(ids.numpy(), log_probs)
        offsets, flat = kept
        if (total := int(offsets[-1])) > len(flat):
            flat = drawn.kept.ids[:total].cpu()
            self._kept_guess = 4 * total
        return Draws(ids.numpy(), log_probs, offsets.numpy(), flat[:total].numpy())


class _Rows:
    """A step's tokens as the layers want them."""

    def __init__(self, step: EngineStep, slots: dict[KVPages, Any], network: Network) -> None:
        self._slots = slots
        device = network.ranks.device
        tp = network.ranks.tp.size()
        filler = np.zeros(-len(step.tokens) % tp if len(step.tokens) else tp, np.int64)
        # One copy to the device for all three.
        parts = [np.concatenate([step.tokens, filler]), step.positions.ravel(), step.draw_rows]
        joined = torch.from_numpy(np.concatenate(parts)).to(device, non_blocking=True)
        self.tokens, positions, self.drawing = joined.split([len(part) for part in parts])
        self.positions = positions.view(step.positions.shape)
        self.count = len(step.tokens)
        tables = step.page_tables.tolist()
        self._step = CacheStep(tables, step.starts.tolist(), step.counts.tolist(), PAGE, device)

    def attend(
        self, pages: KVPages, q: Tensor, k: Tensor, v: Tensor, scale: Any, sinks: Any = None
    ) -> Tensor:
        if not len(q):  # this rank is only here for the other EP ranks' tokens
            return q[:, :, : v.shape[2]]
        cache, slot = self._slots[pages]
        return cached_attention(q, k, v, cache, slot, self._step, scale, pages.window, sinks)


def _cache_shapes(network: Network) -> dict[tuple[int, int], list[KVPages]]:
    """What this rank's layers keep while decoding, by its heads here and their width."""
    shapes: dict[tuple[int, int], list[KVPages]] = {}
    for layer in (layer for stage in network.stages for layer in stage.decoder.layers):
        for pages in declared(layer.block, KVPages):
            heads = max(1, pages.kv_heads // network.ranks.tp.size())
            shapes.setdefault((heads, pages.head_dim), []).append(pages)
    return shapes


def _per_row(values: np.ndarray) -> Any:
    return values[0].item() if (values == values[0]).all() else torch.from_numpy(values)
