"""From prompts to scored samples: each rank plays some of the episodes, and all get the whole."""

import asyncio
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from rl_envs import Episode, Generate, Prompt, Segment, Task, summarize
from rl_envs.support import all_of
from rl_megatron._config import RunConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all
from rl_megatron._errors import InputError
from rl_megatron._generate.interface import Answer, Request
from rl_megatron._generate.sources import Source
from rl_megatron._run.ahead import Drawn
from rl_megatron._run.run import say
from rl_megatron._run.task import Inputs, make_runner, prompt_at

_ALWAYS_LOGGED = ("no_verdict", "errors", "timeouts")


class EpisodeSource:
    def __init__(self, config: RunConfig, inputs: Inputs, task: Task, source: Source) -> None:
        self._config, self._inputs, self._source = config, inputs, source
        self._runner = make_runner(config, task, inputs, source.main_thread)
        self._idle, self._idle_since = 0.0, time.perf_counter()
        self._has_turns = config.data.env is not None or config.data.tools is not None
        sampling = config.sampling
        self._sampled = Request(
            (), (), 0, config.temperature, sampling.top_p, sampling.top_k, sampling.stop
        )
        self._greedy = Request((), (), 0, 0, 1, stop=sampling.stop)
        self.has_held_out = bool(inputs.held_out)

    def draw(self, version: int, step: int, prompts_drawn: int) -> Callable[[], Drawn]:
        """Begin a step's episodes with the present weights. Call the result to wait for them."""
        config = self._config
        finish = self._start(
            version,
            range(prompts_drawn, prompts_drawn + config.sampling.prompts_per_step),
            lambda count: prompt_at(self._inputs.prompts, config, count),
            config.sampling.group_size,
            self._sampled,
        )
        return lambda: self._drawn(version, step, finish())

    def _drawn(self, version: int, step: int, episodes: list[Episode]) -> Drawn:
        sampling, size = self._config.sampling, self._config.sampling.group_size
        samples = [
            _sample(
                segment, episode.reward, index // size, index if len(episode.segments) > 1 else None
            )
            for index, episode in enumerate(episodes)
            if episode.reward is not None
            for segment in episode.segments
        ]
        if not samples:
            raise InputError(
                f"step {step}: no episode has a reward, so there is nothing to train on. "
                f"The first: {_why_unscored(episodes[0])}"
            )
        self._tell_faults(f"step {step}", episodes)
        rows = [self._row(index // size, one) for index, one in enumerate(episodes)]
        return Drawn(version, sampling.prompts_per_step, samples, rows, self._metrics(episodes))

    def evaluate(self, step: int) -> float:
        """The mean reward of one greedy episode for each held-out prompt. NaN if none has one."""
        held_out = self._inputs.held_out
        # Counts below zero, so that an environment's seeds are never those of training.
        counts = range(-len(held_out), 0)
        episodes = self._start(step, counts, held_out.__getitem__, 1, self._greedy)()
        self._tell_faults(f"step {step}, held out", episodes)
        rewards = [episode.reward for episode in episodes if episode.reward is not None]
        return math.fsum(rewards) / len(rewards) if rewards else math.nan

    def evaluation(self, step: int) -> dict[str, float]:
        """The metrics of the held-out prompts. Those of step 0 go into the first step's row."""
        reward = self.evaluate(step)
        if step == 0:
            say(f"step 0: eval_reward {reward:.3f}")
        return {"eval_reward" if step else "eval_reward_before": reward}

    def take_idle(self) -> float:
        """The seconds between one draw's end and the next one's start, since the last call."""
        idle, self._idle = self._idle, 0.0
        return idle

    def _start(
        self, version: int, counts: range, prompt: Callable[[int], Prompt], size: int, like: Request
    ) -> Callable[[], list[Episode]]:
        """The episodes of each prompt in turn, never in the order in which they end."""
        ranks = dist.get_world_size()

        async def play(count: int) -> list[Episode]:
            generate = _batched(self._source, count, like, 1 if self._has_turns else size)
            return await self._runner.play(prompt(count), generate, count=count, group_size=size)

        async def play_share() -> list[list[Episode]]:
            share = await all_of(map(play, counts[dist.get_rank() :: ranks]))
            self._idle_since = time.perf_counter()
            return share

        def gather() -> list[Episode]:
            shares = from_all(wait())
            return [one for at in range(len(counts)) for one in shares[at % ranks][at // ranks]]

        self._idle += time.perf_counter() - self._idle_since
        wait = self._source.start(version, play_share)
        return gather

    def _tell_faults(self, when: str, episodes: Sequence[Episode]) -> None:
        if errors := [episode.error for episode in episodes if episode.error is not None]:
            say(f"{when}: left out {len(errors)} of {len(episodes)} episodes. {errors[0]}")
        if self._config.exact and any(episode.timed_out for episode in episodes):
            say(f"{when}: a time-out was skipped, so from here the run may not repeat exactly")

    def _metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        has_several = any(len(episode.rewards) > 1 for episode in episodes)
        return {
            name: value
            for name, value in summarize(episodes).items()
            if (has_several if name.startswith("reward/") else self._has_turns)
            or name in _ALWAYS_LOGGED
        }

    def _row(self, group: int, episode: Episode) -> dict[str, Any]:
        row: dict[str, Any] = {
            "group_index": group,
            "prompt": episode.prompt.content,
            "label": episode.prompt.label,
            "response": episode.response,
            "reward": episode.reward,
        }
        if len(episode.rewards) > 1:
            row["rewards"] = episode.rewards
        if episode.error is not None:
            row["error"] = episode.error
        if self._has_turns:
            row |= {"turns": episode.turns, "ended": episode.ended, "messages": episode.messages}
        return row


def _batched(source: Source, key: int, like: Request, size: int) -> Generate:
    """Join each `size` calls into one request. A `Sampler` gets a prompt with all of its seeds."""
    waiting: list[tuple[int, asyncio.Future[Answer]]] = []

    async def generate(tokens: list[int], seed: int, max_new_tokens: int) -> Answer:
        if len(waiting) < size - 1:
            waiting.append((seed, answer := asyncio.get_running_loop().create_future()))
            return await answer
        seeds = [*(earlier for earlier, _ in waiting), seed]
        request = dataclasses.replace(
            like, prompt=tokens, seeds=seeds, max_new_tokens=max_new_tokens
        )
        *others, own = await source.generate(request, key)
        for (_, answer), other in zip(waiting, others, strict=True):
            answer.set_result(other)
        return own

    return generate


def _sample(segment: Segment, reward: float, group: int, rollout: int | None) -> Sample:
    ids = offsets = None
    if (kept := segment.kept_ids) is not None:
        ids = list(itertools.chain.from_iterable(kept))
        offsets = [0, *itertools.accumulate(map(len, kept))]
    return Sample(
        tokens=segment.tokens,
        response_length=segment.response_length,
        reward=reward,
        group_index=group,
        loss_mask=segment.loss_mask if len(segment.answers) > 1 else None,
        rollout_id=rollout,
        rollout_log_probs=segment.log_probs,
        rollout_top_p_token_ids=ids,
        rollout_top_p_token_offsets=offsets,
        rollout_vocab_size=segment.answers[0][1].vocab_size,
    )


def _why_unscored(episode: Episode) -> str:
    cause = "a reward was None" if episode.turns else "its opening does not fit the model's context"
    return episode.error or f"{episode.prompt.source}: {cause}"
