"""One step of the engine, on the trainer's own layers and weights."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import rl_ppo_fused
from rl_megatron._generate.pages import PAGE
from rl_megatron._generate.recorded import RecordedSteps
from rl_megatron._generate.rows import LayerCaches, Rows, cache_shapes
from rl_megatron._generate.step import NO_DRAWS, CacheSize, Draws, EngineStep
from rl_megatron._learner.network import Network
from rl_megatron._model.states import slot_bytes


def page_bytes(network: Network) -> int:
    """What a page takes on this rank."""
    shapes = cache_shapes(network).items()
    values = 2 * PAGE * sum(len(users) * heads * head_dim for (heads, head_dim), users in shapes)
    return values * getattr(torch, network.config.dtype).itemsize


def state_bytes(network: Network) -> int:
    """What one sequence's recurrent state takes on this rank."""
    return slot_bytes(list(network.binding.recurrences), network.ranks.tp.size())


class ModelRunner:
    """Holds the KV cache, so it lives only as long as the weights stay as they are."""

    def __init__(self, network: Network, size: CacheSize, vocab_size: int) -> None:
        self._network = network
        self._vocab_size = vocab_size
        self._caches = LayerCaches(network, size)
        self._recorded = RecordedSteps(network, self._caches)
        self._kept_guess = 1 << 16

    @torch.no_grad()
    def run(self, step: EngineStep) -> Draws | None:
        """Compute the step. Only the last stage's ranks know what was drawn."""
        self._caches.copy_pages(step.page_copies)
        hidden = self._through_stages(step)
        if hidden is None:
            return None
        if not len(step.draw_rows):
            return NO_DRAWS
        hidden = self._network.arithmetic.gather_tokens(hidden)
        drawing = torch.from_numpy(step.draw_rows).to(hidden.device, non_blocking=True)
        return self._draw(hidden.index_select(0, drawing), step)

    def _through_stages(self, step: EngineStep) -> Tensor | None:
        network = self._network
        ranks = network.ranks
        padded = self._recorded.rows_for(step)
        rows = padded or Rows.of(step, network, self._caches)
        pipeline = dist.get_process_group_ranks(ranks.pp)
        here = ranks.pp.rank()
        for stage in network.stages:
            if not stage.pre_process:
                dist.recv(rows.input_of(stage), pipeline[here - 1], ranks.pp)
            hidden = self._recorded.forward(padded, stage, step) if padded else rows.forward(stage)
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
            never=self._network.spec.reserved_ids,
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


def _per_row(values: np.ndarray) -> Any:
    return values[0].item() if (values == values[0]).all() else torch.from_numpy(values)
