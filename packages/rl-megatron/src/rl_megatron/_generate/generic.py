"""The built-in sampler for a model without a family, on `transformers`' `generate`.

That knows every kind of cache. Tokens are drawn as the engine draws them, from a seed and a
position. A batch runs until its longest answer ends, and shares no prefix.
"""

import functools
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rl_megatron._config import Sampling
from rl_megatron._errors import RunError
from rl_megatron._generate.draws import TokenDrawer
from rl_megatron._generate.engine import Engine
from rl_megatron._generate.interface import Answer, Request, StopReason
from rl_megatron._generate.rules import RequestRules, keeps_ids
from rl_megatron._generate.users_sampler import SamplerAdapter
from rl_megatron._learner.network import Network
from rl_megatron._model.generic import GenericDecoder


@dataclass
class _Draw:
    """An answer on its way. `tokens` has the prompt, then what has been drawn."""

    request: Request
    seed: int
    tokens: list[int]
    log_probs: list[float] = field(default_factory=list)
    kept_ids: list[list[int]] = field(default_factory=list)
    stop_reason: StopReason | None = None


class GenericEngine(Engine):
    """Takes the engine's place. Requests that are made together are drawn together."""

    def __init__(self, network: Network, settings: Sampling, tokenizer: Any | None) -> None:
        super().__init__(network, settings, tokenizer)
        self._batches = SamplerAdapter(_BatchSampler(network, settings, self.rules))
        self._version = 0

    @property
    def longest_sequence(self) -> int:
        return self.network.spec.context_length

    @asynccontextmanager
    async def serving(self, version: int) -> AsyncIterator[None]:
        self._version = version
        yield

    async def generate(self, request: Request) -> Sequence[Answer]:
        answers = await self._batches.generate(self.rules.checked(request))
        return [replace(answer, version=self._version) for answer in answers]


def make_engine(network: Network, settings: Sampling, tokenizer: Any | None) -> Engine:
    return (GenericEngine if network.spec.is_generic else Engine)(network, settings, tokenizer)


class _BatchSampler:
    def __init__(self, network: Network, settings: Sampling, rules: RequestRules) -> None:
        self._network = network
        self._decoder = cast(GenericDecoder, network.generic)
        self._batch_size = settings.batch_size
        self._rules = rules
        self._drawer = TokenDrawer(network, rules.vocab_size)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """It reads the trainer's own."""

    @torch.no_grad()
    def sample(self, requests: Sequence[Request]) -> list[list[Answer]]:
        self._decoder.refresh()
        groups = [[_Draw(x, seed, list(x.prompt)) for seed in x.seeds] for x in requests]
        alike = defaultdict(list)
        for draw in sorted((x for group in groups for x in group), key=lambda x: len(x.tokens)):
            alike[0 if self._takes_padding else len(draw.tokens)].append(draw)
        for draws in alike.values():
            for batch in self._batches(draws):
                self._generate(batch)
        return [list(map(self._answer, group)) for group in groups]

    def _batches(self, draws: list[_Draw]) -> Iterable[list[_Draw]]:
        """A row goes on after its answer's end, and must not pass the context meanwhile."""
        batch: list[_Draw] = []
        most_new = 0
        for draw in draws:  # the shortest prompt first
            most_new = max(most_new, draw.request.max_new_tokens)
            is_too_long = len(draw.tokens) + most_new > self._network.spec.context_length
            if batch and (is_too_long or len(batch) == self._batch_size):
                yield batch
                batch = []
                most_new = draw.request.max_new_tokens
            batch.append(draw)
        yield batch

    def _generate(self, draws: list[_Draw]) -> None:
        def choose(ids: Tensor, _: Tensor) -> Tensor:
            """Scores from which `generate`'s greedy choice is the token that we drew."""
            self._draw([at for at, x in enumerate(draws) if x.stop_reason is None], draws)
            chosen = ids.new_tensor([draw.tokens[-1] for draw in draws])
            return torch.nn.functional.one_hot(chosen, self._network.spec.vocab_size).float()

        def are_done(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return ids.new_tensor([x.stop_reason is not None for x in draws], dtype=torch.bool)

        self._run(
            [draw.tokens for draw in draws],
            max(draw.request.max_new_tokens for draw in draws),
            logits_processor=[choose],
            stopping_criteria=[are_done],
        )

    def _run(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> None:
        width = max(map(len, prompts))
        as_tensor = functools.partial(torch.tensor, device=self._network.ranks.device)
        self._decoder.model.generate(
            input_ids=as_tensor([[0] * (width - len(x)) + x for x in prompts]),
            attention_mask=as_tensor([[0] * (width - len(x)) + [1] * len(x) for x in prompts]),
            max_new_tokens=new_tokens,
            do_sample=False,
            use_cache=True,
            **options,
        )

    def _draw(self, rows: list[int], batch: list[_Draw]) -> None:
        draws = [batch[at] for at in rows]
        requests = [draw.request for draw in draws]
        drawn = self._drawer.draw_each(
            self._decoder.hidden[rows, -1],
            seeds=np.array([draw.seed for draw in draws]),
            positions=np.array([len(draw.tokens) for draw in draws]),
            temperature=np.array([x.temperature for x in requests], np.float64),
            top_p=np.array([x.top_p for x in requests], np.float64),
            top_k=np.array([x.top_k or 0 for x in requests]),
        )
        if drawn.kept_ids is not None and drawn.kept_offsets is not None:
            kept = np.split(drawn.kept_ids, drawn.kept_offsets[1:-1])
            for draw, ids in zip(draws, kept, strict=True):
                draw.kept_ids.append(ids.tolist())
        tokens, log_probs = drawn.tokens.tolist(), drawn.log_probs.tolist()
        for draw, token, log_prob in zip(draws, tokens, log_probs, strict=True):
            if not math.isfinite(log_prob):
                raise RunError(
                    f"the sampler's logits are not finite at position {len(draw.tokens)}"
                )
            draw.tokens.append(token)
            draw.log_probs.append(log_prob)
            draw.stop_reason = self._rules.stop_reason(draw.request, draw.tokens)

    def _answer(self, draw: _Draw) -> Answer:
        request = draw.request
        return Answer(
            draw.tokens[len(request.prompt) :],
            draw.log_probs,
            draw.kept_ids if keeps_ids(request) else None,
            draw.stop_reason,
            vocab_size=self._rules.vocab_size,
        )

    @functools.cached_property
    def _takes_padding(self) -> bool:
        """Whether padding before a prompt changes nothing. Some models ignore their mask."""
        outputs = []
        for prompts in ([[1, 2]], [[1, 2], [1] * 7]):
            self._run(prompts, 2)  # the stand-in logits make the first new token 0 in both
            outputs.append(self._decoder.hidden[0, -1].float())
        alone, padded = outputs
        tolerance = 1e-4 if self._network.config.dtype == "float32" else 2e-2
        return bool((alone - padded).norm() <= tolerance * alone.norm())
