"""From a step's last hidden states to its drawn tokens, on the host."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rl_ppo_fused
from rl_megatron._dist.notices import warn_once
from rl_megatron._generate.step import Draws, EngineStep, Floats, Ints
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
        options = step.temperature, step.top_p, step.top_k
        if self._records and len(step.draw_rows) <= _MOST_RECORDED:
            temperatures, top_p, top_k = (set(values.tolist()) for values in options)
            # The number of ids that top-p keeps is a size that a recording could not follow.
            if len(temperatures) == 1 and top_p == {1} and top_k == {0}:
                return self._fixed(hidden, len(step.draw_rows), *temperatures).draw(hidden, step)
        rows = torch.from_numpy(step.draw_rows).to(hidden.device, non_blocking=True)
        hidden = hidden.index_select(0, rows)
        return self.draw_each(hidden, step.seeds, step.draw_positions, *options)

    def draw_each(
        self,
        hidden: Tensor,
        seeds: Ints,
        positions: Ints,
        temperature: Floats,
        top_p: Floats,
        top_k: Ints,
    ) -> Draws:
        """One draw from each row of `hidden`. The arrays are as in an `EngineStep`."""
        drawn = _linear_draw(
            self._network,
            hidden,
            seeds=torch.from_numpy(seeds),
            positions=torch.from_numpy(positions),
            temperature=_per_row(temperature),
            top_p=_per_row(top_p),
            top_k=_per_row(top_k),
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
        self._is_checked = False

    def draw(self, hidden: Tensor, step: EngineStep) -> Draws:
        count = len(step.draw_rows)
        self._numbers[0, count:] = 0
        self._numbers[:, :count] = step.draw_rows, step.seeds, step.draw_positions
        torch.index_select(hidden, 0, self._rows, out=self._hidden)
        if not self._is_checked and self.recorded.replay is not None:
            # These are other rows, seeds and positions than those that it was recorded on.
            self._is_checked = True
            if not self.recorded.check():
                warn_once("sampling is slower: a recorded draw differs from a plain one")
        words = self.recorded().numpy().copy()
        return Draws(words[: 2 * count].view(np.int64), words[2 * len(self._hidden) :][:count])


def _linear_draw(network: Network, hidden: Tensor, **options: Any) -> rl_ppo_fused.Draw:
    never = network.spec.reserved_ids
    return rl_ppo_fused.linear_draw(hidden, never=never, **options, **network.head(()))


def _per_row(values: np.ndarray) -> Any:
    """One number if all rows have it."""
    first = values.item(0)
    return first if len(values) == 1 or (values == first).all() else torch.from_numpy(values)
