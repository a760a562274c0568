"""From prompts to scored samples: each rank draws and scores a share, and all get the whole."""

import asyncio
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from rl_megatron._config import RunConfig
from rl_megatron._data.rewards import Reward
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all, together
from rl_megatron._generate.event_loop import EventLoop
from rl_megatron._generate.interface import Answer, Generator, Request
from rl_megatron._run.task import Question, Task, next_questions, seed_of


@dataclass(frozen=True)
class Drawn:
    """One step's data."""

    prompts: int
    samples: list[Sample]
    rows: list[dict[str, Any]]  # for samples.jsonl


@dataclass(frozen=True)
class _Scored:
    answer: Answer
    text: str
    reward: float


class EpisodeSource:
    def __init__(self, config: RunConfig, task: Task, reward: Reward, generator: Generator) -> None:
        self._config, self._task, self._reward, self._generator = config, task, reward, generator
        self._events = EventLoop()
        self.has_held_out = bool(task.held_out)

    def draw(self, step: int, prompts_drawn: int) -> Drawn:
        """The data of the update that follows `step` updates."""
        config, sampling = self._config, self._config.sampling
        questions = next_questions(self._task, config, prompts_drawn)
        requests = [
            Request(
                question.tokens,
                [seed_of(config.seed, step, group, at) for at in range(sampling.group_size)],
                sampling.max_new_tokens,
                config.temperature,
                sampling.top_p,
            )
            for group, question in enumerate(questions)
        ]
        groups = self._answer(questions, requests, step)
        drawn = [(group, one) for group, scored in enumerate(groups) for one in scored]
        return Drawn(
            len(questions),
            [_sample(questions[group], group, one) for group, one in drawn],
            [_row(step + 1, questions[group], group, one) for group, one in drawn],
        )

    def evaluate(self, step: int) -> float:
        """The mean reward of one greedy answer to each held-out prompt."""
        questions, length = self._task.held_out, self._config.sampling.max_new_tokens
        requests = [Request(question.tokens, [0], length, 0, 1) for question in questions]
        groups = self._answer(questions, requests, step)
        return math.fsum(scored[0].reward for scored in groups) / len(groups)

    def close(self) -> None:
        self._events.close()

    def _answer(
        self, questions: Sequence[Question], requests: Sequence[Request], step: int
    ) -> list[list[_Scored]]:
        ranks = dist.get_world_size()
        mine = slice(dist.get_rank(), None, ranks)

        async def generate() -> list[Sequence[Answer]]:
            async with self._generator.serving(step):
                return await asyncio.gather(*map(self._generator.generate, requests[mine]))

        def generate_and_score() -> list[list[_Scored]]:
            return [
                [self._score(question, answer) for answer in group]
                for question, group in zip(
                    questions[mine], self._events.run(generate()), strict=True
                )
            ]

        shares = from_all(together(generate_and_score))
        return [shares[index % ranks][index // ranks] for index in range(len(requests))]

    def _score(self, question: Question, answer: Answer) -> _Scored:
        text = self._task.tokenizer.decode(answer.tokens, skip_special_tokens=True)
        return _Scored(answer, text, self._reward(question.prompt, text))


def _sample(question: Question, group: int, scored: _Scored) -> Sample:
    answer, ids, offsets = scored.answer, None, None
    if answer.kept_ids is not None:
        ids = [token for kept in answer.kept_ids for token in kept]
        offsets = [0, *itertools.accumulate(map(len, answer.kept_ids))]
    return Sample(
        tokens=[*question.tokens, *answer.tokens],
        response_length=len(answer.tokens),
        reward=scored.reward,
        group_index=group,
        rollout_log_probs=answer.log_probs,
        rollout_top_p_token_ids=ids,
        rollout_top_p_token_offsets=offsets,
    )


def _row(step: int, question: Question, group: int, scored: _Scored) -> dict[str, Any]:
    return {
        "step": step,
        "group_index": group,
        "prompt": question.prompt.content,
        "label": question.prompt.label,
        "response": scored.text,
        "reward": scored.reward,
    }
