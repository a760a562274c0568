"""Rolling out prompts: each rank runs some of the groups, and all get the whole."""

import asyncio
import dataclasses
import itertools
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from rl_envs import Episode, Generate, Image, Task
from rl_envs.support import all_of
from rl_megatron._config import RunConfig, Sampling
from rl_megatron._config.sources import has_agent, has_turns, source_configs
from rl_megatron._data.sample import Sample
from rl_megatron._dist.memory import memory_explained
from rl_megatron._dist.shares import all_results, own_share
from rl_megatron._episodes.inputs import Inputs, make_runner
from rl_megatron._episodes.mix import Pick
from rl_megatron._episodes.reward_model import RewardModels
from rl_megatron._episodes.segments import sample_of, without_tokens
from rl_megatron._generate.driver import GeneratorDriver
from rl_megatron._generate.interface import Answer, Request
from rl_megatron._logs.console import say

T = TypeVar("T")

VERSIONS = "rollout_versions"  # in a sample's `extra`, with partial rollouts

PlayEpisode = Callable[[Generate], Awaitable[None]]
EpisodeDriver = Callable[[PlayEpisode], Awaitable[None]]  # see `Runner.play_each`


class Answering(Protocol):
    async def generate(self, request: Request) -> Sequence[Answer]: ...


@dataclass(frozen=True)
class FinishedEpisode:
    """An episode, and what is left of its tokens once it has crossed to the other ranks."""

    episode: Episode
    samples: list[Sample]  # still without their reward, group and rollout
    answer_lengths: list[int]
    is_truncated: bool  # whether some answer was cut off at its limit
    source: str
    has_turns: bool  # whether its source has an environment, tools or an agent
    branches: int  # the conversations that an agent's calls form; any other episode is one
    versions: list[tuple[int, int]]  # in partial rollouts, each with its number of tokens


Group = list[FinishedEpisode]


class RolloutWorker:
    """Runs this rank's share of some groups of episodes, and gathers all of them.

    Attributes:
        busy_seconds, idle_seconds: Its time in and between batches, for a reader to reset.
    """

    def __init__(
        self,
        config: RunConfig,
        inputs: Inputs,
        tasks: Mapping[str, Task],
        generator: GeneratorDriver,
    ) -> None:
        self._config = config
        self._generator = generator
        self._sources = source_configs(config)
        self._runners = {
            name: make_runner(source, tasks[name], inputs, generator.main_thread)
            for name, source in self._sources.items()
        }
        self._reward_models = RewardModels(self._sources)
        self.busy_seconds = 0.0
        self.idle_seconds = 0.0
        self._idle_since = time.perf_counter()
        self.runs_beside_training = generator.runs_beside_training
        # Each rank's endpoint would say this itself, so `tell_faults` says it for them all.
        logging.getLogger("rl_envs.endpoint").setLevel(logging.ERROR)
        self._told_ignored: set[str] = set()

    def start(
        self, version: int, picks: Sequence[Pick], size: int, temperature: float
    ) -> Callable[[], list[Group]]:
        """Begin a group of `size` for each pick. The result gives them in the picks' order."""
        like = request_like(self._config.sampling, temperature)

        async def run_group(pick: Pick) -> Group:
            turns = has_turns(self._sources[pick.source])
            own = dataclasses.replace(like, affinity=pick.count)
            # With turns, a group's episodes soon have different prompts, so none waits for another.
            generate = as_generate(self._generator, own, 1 if turns else size)
            return await self.play(pick, [lambda play: play(generate)] * size)

        def gather() -> list[Group]:
            groups = all_results(wait())
            self.add_model_rewards(groups)
            return groups

        wait = self.run(version, lambda: all_of(map(run_group, own_share(picks))))
        return gather

    def run(self, version: int, work: Callable[[], Awaitable[T]]) -> Callable[[], T]:
        """Begin `work`, which may use the generator. Call the result to wait for it."""
        started = time.perf_counter()

        async def timed() -> T:
            result = await work()
            self._idle_since = time.perf_counter()
            self.busy_seconds += self._idle_since - started
            return result

        self.idle_seconds += started - self._idle_since
        with memory_explained(self._config, sampling=True):
            return self._generator.start(version, timed)

    async def play(self, pick: Pick, drivers: Sequence[EpisodeDriver]) -> Group:
        """A group, with an episode for each driver. A reward model has not yet scored it."""
        runner = self._runners[pick.source]
        episodes = await runner.play_each(pick.prompt, drivers, count=pick.count)
        return [_finished(one, pick.source, self._sources[pick.source]) for one in episodes]

    def add_model_rewards(self, groups: Sequence[Group]) -> None:
        """All ranks call it on their main threads, since a reward model's pass takes them all."""
        self._reward_models.score([one for group in groups for one in group])

    def tell_faults(self, when: str, episodes: Sequence[Episode]) -> None:
        if errors := [episode.error for episode in episodes if episode.error is not None]:
            say(f"{when}: left out {len(errors)} of {len(episodes)} episodes. {errors[0]}")
        if self._config.exact and any(episode.timed_out for episode in episodes):
            say(f"{when}: a time-out was skipped, so from here the run may not repeat exactly")
        if ignored := {name for one in episodes for name in one.ignored} - self._told_ignored:
            self._told_ignored |= ignored
            names = ", ".join(sorted(ignored))
            say(f"{when}: the agent sets {names}, but sampling follows the run's settings")


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    return [one.episode for group in groups for one in group]


def truncated_share(groups: Sequence[Group]) -> float:
    return sum(one.is_truncated for group in groups for one in group) / sum(map(len, groups))


def _finished(episode: Episode, name: str, source: RunConfig) -> FinishedEpisode:
    is_partial = source.sampling.round_tokens > 0
    answers = episode.answers
    versions = Counter(itertools.chain(*map(_versions, answers)) if is_partial else ())
    samples = []
    for segment in () if episode.reward is None else episode.segments:
        extra = {VERSIONS: segment.spread(_versions, 0)} if is_partial else None
        samples.append(sample_of(segment, extra))
    return FinishedEpisode(
        without_tokens(episode),
        samples,
        answer_lengths=[len(answer.tokens) for answer in answers],
        is_truncated=any(answer.stop_reason == "length" for answer in answers),
        source=name,
        has_turns=has_turns(source),
        branches=len(episode.segments) if has_agent(source) else 1,
        versions=sorted(versions.items()),
    )


def _versions(answer: Answer) -> Sequence[Any]:
    count = len(answer.tokens)  # an agent's stop string may have cut them since
    return answer.versions[:count] if answer.versions else [answer.version] * count


def request_like(sampling: Sampling, temperature: float) -> Request:
    """What all of a batch's requests have in common."""
    top_p, top_k = (sampling.top_p, sampling.top_k) if temperature else (1, None)
    return Request((), (), 0, temperature, top_p, top_k, sampling.stop)


def as_generate(generator: Answering, like: Request, size: int = 1) -> Generate:
    """The generator as rl-envs calls it.

    Each `size` calls are joined into one request, so a `Sampler` gets a prompt with all its seeds.
    """
    waiting: list[tuple[int, asyncio.Future[Answer]]] = []

    async def generate(
        tokens: list[int],
        seed: int,
        max_new_tokens: int,
        stop: Sequence[str] = (),
        images: Sequence[Image] = (),
    ) -> Answer:
        if len(waiting) < size - 1:
            waiting.append((seed, answer := asyncio.get_running_loop().create_future()))
            return await answer
        seeds = [*(earlier for earlier, _ in waiting), seed]
        request = dataclasses.replace(
            like,
            prompt=tokens,
            seeds=seeds,
            max_new_tokens=max_new_tokens,
            stop=(*like.stop, *stop),
            images=images,
        )
        *others, own = await generator.generate(request)
        for (_, answer), other in zip(waiting, others, strict=True):
            answer.set_result(other)
        return own

    return generate
