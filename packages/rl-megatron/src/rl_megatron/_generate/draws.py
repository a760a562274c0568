"""From a step's last hidden states to its drawn tokens, on the host."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rl_ppo_fused
from rl_megatron._generate.step import Draws, EngineStep
from rl_megatron._learner.network import Network
from rl_megatron._model.recording import Recorded
from rl_megatron._model.recording.cpu_memory import BufferPool

# With more draws than this, Python's share is small, and the logits would be a large buffer.
_MOST_RECORDED = 16
_MOST_RECORDINGS = 64  # each size has one for each temperature


class TokenDrawer:
    """Draws with `linear_draw`. On one CPU rank, a few draws from all ids are recorded too."""

    def __init__(self, network: Network, vocab_size: int) -> None:
        self._network = network
        self._vocab_size = vocab_size
        self.pool = BufferPool()
        self._records = network.ranks.device.type == "cpu" and network.ranks.tp.size() == 1
        self._recordings: dict[tuple[int, float], _FixedDraw] = {}
        self._kept_guess = 1 << 16

    def draw(self, hidden: Tensor, step: EngineStep) -> Draws:
        """`hidden` has all of the step's rows."""
        temperature, top_p, top_k = map(_per_row, (step.temperature, step.top_p, step.top_k))
        # The number of ids that top-p keeps is a size that a recording could not follow.
        is_plain = type(temperature) is type(top_p) is float and type(top_k) is int
        is_plain = is_plain and top_p == 1 and top_k == 0
        if self._records and is_plain and len(step.draw_rows) <= _MOST_RECORDED:
            return self._fixed(hidden, len(step.draw_rows), temperature).draw(hidden, step)
        rows = torch.from_numpy(step.draw_rows).to(hidden.device, non_blocking=True)
        drawn = _linear_draw(
            self._network,
            hidden.index_select(0, rows),
            seeds=torch.from_numpy(step.seeds),
            positions=torch.from_numpy(step.draw_positions),
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            vocab_size=self._vocab_size,
        )
        return self._on_host(drawn)

    def _fixed(self, hidden: Tensor, draws: int, temperature: float) -> "_FixedDraw":
        key = 1 << (draws - 1).bit_length(), temperature
        if key not in self._recordings:
            if len(self._recordings) == _MOST_RECORDINGS:
                self._recordings.clear()
            draw = functools.partial(
                _linear_draw, self._network, temperature=temperature, vocab_size=self._vocab_size
            )
            rows = hidden.new_empty(key[0], hidden.shape[1])
            self._recordings[key] = _FixedDraw(draw, rows, self.pool)
        return self._recordings[key]

    def _on_host(self, drawn: rl_ppo_fused.Draw) -> Draws:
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


class _FixedDraw:
    """As many draws as `hidden` has rows, on fixed buffers."""

    def __init__(self, draw: Any, hidden: Tensor, pool: BufferPool) -> None:
        self._hidden = hidden
        self._numbers = np.zeros((3, len(hidden)), np.int64)
        self._rows, seeds, positions = torch.from_numpy(self._numbers)

        def tokens_and_log_probs() -> Tensor:
            drawn = draw(hidden, seeds=seeds, positions=positions)
            return torch.cat([drawn.tokens.view(torch.float32), drawn.log_probs])

        self.recorded = Recorded(tokens_and_log_probs, hidden.device, pool)

    def draw(self, hidden: Tensor, step: EngineStep) -> Draws:
        count = len(step.draw_rows)
        self._numbers[0, count:] = 0
        self._numbers[:, :count] = step.draw_rows, step.seeds, step.draw_positions
        torch.index_select(hidden, 0, self._rows, out=self._hidden)
        words = self.recorded().numpy().copy()
        return Draws(words[: 2 * count].view(np.int64), words[2 * len(self._hidden) :][:count])


def _linear_draw(network: Network, hidden: Tensor, **options: Any) -> rl_ppo_fused.Draw:
    never = network.spec.reserved_ids
    return rl_ppo_fused.linear_draw(hidden, never=never, **options, **network.head(()))


def _per_row(values: np.ndarray) -> Any:
    """One number if all rows have it."""
    first = values.item(0)
    return first if len(values) == 1 or (values == first).all() else torch.from_numpy(values)
