"""The rounds that draw one step, and the groups that go on after it.

Tokens are counted and no clock is read, so which groups a step takes follows from the seed, the
data and the settings. Every rank keeps the same list of groups, and plays some of them.
"""

import asyncio
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from rl_envs.support import all_of
from rl_megatron._config import RunConfig
from rl_megatron._config.sources import has_agent, has_turns, key_of, source_configs
from rl_megatron._dist.agree import RankError, from_all
from rl_megatron._dist.large_values import from_all_large
from rl_megatron._episodes.dynamic import differs
from rl_megatron._episodes.mix import Mix, Pick
from rl_megatron._episodes.partial.episode import PausingEpisode
from rl_megatron._episodes.partial.exchange import RoundExchange
from rl_megatron._episodes.partial.group import GroupInFlight, PlayedGroup
from rl_megatron._episodes.partial.pool import SourceGroups, StepChoice
from rl_megatron._episodes.worker import Group, RolloutWorker, as_generate, request_like
from rl_megatron._errors import InputError
from rl_megatron._generate.driver import GeneratorDriver
from rl_megatron._logs.console import say
from rl_megatron._store.progress import Progress
from rl_megatron._store.unfinished import EpisodeRecord, UnfinishedGroup

# What a group's rank says of it after a round. The other ranks say 0, so a sum carries it.
_GOES_ON, _ENDED, _ENDED_EQUAL = range(3)


@dataclass(frozen=True)
class SourceDraw:
    """What one step has done with one source.

    Attributes:
        used: The groups that have left the flight: first the `share` that the step takes, and then
            those that dynamic sampling has passed over.
        begun: The new prompts.
    """

    share: int
    used: list[tuple[Pick, Group]]
    begun: list[Pick]


@dataclass(frozen=True)
class PartialDraw:
    sources: dict[str, SourceDraw]
    unfinished: tuple[UnfinishedGroup, ...]
    rounds: int


@dataclass
class _Step:
    number: int
    version: int
    choices: dict[str, StepChoice]
    rounds: int = 0

    @property
    def is_complete(self) -> bool:
        return all(choice.is_complete for choice in self.choices.values())


class PartialRollouts:
    """All ranks make the same calls, on their main threads."""

    def __init__(
        self,
        config: RunConfig,
        sources: Sequence[str],
        mix: Mix,
        worker: RolloutWorker,
        generator: GeneratorDriver,
        tokenizer: Any,
    ) -> None:
        self._sampling = config.sampling
        self._sources = {name: x for name, x in source_configs(config).items() if name in sources}
        self._mix = mix
        self._worker = worker
        self._generator = generator
        self._tokenizer = tokenizer
        self._like = request_like(config.sampling, config.temperature)
        self._carried = {name: SourceGroups() for name in self._sources}
        self._has_drawn = False
        self._exchange = RoundExchange()

    def draw(self, version: int, step: int, progress: Progress) -> Callable[[], PartialDraw]:
        """Begin a step's rounds. Call the result to wait for them.

        Each draw follows the last, so only the first reads the progress's unfinished groups.
        """
        choices = {
            name: StepChoice(
                name,
                carried,
                self._mix.coming(name, progress),
                step,
                self._mix,
                self._sampling,
                can_pause=self._can_pause(name),
            )
            for name, carried in self._carried.items()
        }
        current = _Step(step, version, choices)
        if progress.unfinished and not self._has_drawn:
            self._resume(current, progress.unfinished)
        self._has_drawn = True
        play = functools.partial(self._play_rounds, current)
        wait = self._worker.run(version, play)

        def finish() -> PartialDraw:
            self._gather(wait())
            while not current.is_complete:  # a reward model has found some rewards equal
                self._gather(self._worker.run(version, play)())
            return self._take(current)

        return finish

    def close(self) -> None:
        self._exchange.close()

    @property
    def _groups(self) -> list[GroupInFlight]:
        return [group for carried in self._carried.values() for group in carried.groups]

    def _can_pause(self, name: str) -> bool:
        """Of an agent with parallel calls, only a clock could say that no further call comes."""
        source = self._sources[name]
        return source.data.sequential_agent or not has_agent(source)

    # On the event loop

    async def _play_rounds(self, step: _Step) -> dict[int, Group]:
        """Until the step is complete, or a rank has failed. The KV cache lasts through them all."""
        was_cancelled = False
        while not step.is_complete:
            self._top_up(step)
            step.rounds += 1
            goes_on, was_cancelled = await self._round(
                step, self._sampling.round_tokens or math.inf, is_cancelled=was_cancelled
            )
            if not goes_on:
                return {}  # the rank that failed raises, and the driver tells the others
        if was_cancelled:
            raise asyncio.CancelledError
        return await self._own_results()

    async def _replay(self, step: _Step) -> dict[int, Group]:
        """A round of no tokens, which brings each episode to the end of its record."""
        goes_on, was_cancelled = await self._round(step, 0, is_cancelled=False)
        if was_cancelled:
            raise asyncio.CancelledError
        return await self._own_results() if goes_on else {}

    async def _round(self, step: _Step, tokens: float, *, is_cancelled: bool) -> tuple[bool, bool]:
        """Returns whether all ranks are sound, and whether this one has been cancelled since."""
        groups = [group for group in self._groups if group.ended is None or not tokens]
        failure: BaseException | None = None
        try:
            if is_cancelled:
                raise asyncio.CancelledError
            news = await all_of(self._play_round(group, tokens) for group in groups)
        except RankError:
            raise  # the others are stuck in the engine, and will never hear of it
        except (Exception, asyncio.CancelledError) as error:
            failure = error
            news = [_GOES_ON] * len(groups)
        (failures, *news), is_cancelled = await self._exchange.summed([failure is not None, *news])
        if failure is not None:
            raise failure
        for group, state in zip(groups, news, strict=True):
            group.ended = None if state == _GOES_ON else group.ended or (step.number, step.rounds)
            group.is_equal = state == _ENDED_EQUAL
        return not failures, is_cancelled

    async def _play_round(self, group: GroupInFlight, tokens: float) -> int:
        if group.rank != dist.get_rank():
            return 0
        played = group.played = group.played or self._played(group)
        # Only dynamic sampling holds the next round up for rewards. A reward model's come later.
        has_model = self._sources[group.pick.source].data.reward_model is not None
        needs_rewards = self._sampling.dynamic and not has_model
        await played.play_round(tokens, with_rewards=needs_rewards)
        if not played.is_over:
            return _GOES_ON
        return _ENDED_EQUAL if needs_rewards and not differs(played.task.result()) else _ENDED

    def _played(self, group: GroupInFlight) -> PlayedGroup:
        pick = group.pick
        size = self._sampling.group_size
        like = dataclasses.replace(self._like, affinity=pick.count)
        if not self._can_pause(pick.source):
            generate = as_generate(self._generator, like)
            work = self._worker.play(pick, [lambda play: play(generate)] * size)
            return PlayedGroup(self._generator.lasting_task(work), ())
        records = [*group.record, *[EpisodeRecord()] * size][:size]
        episodes = [
            PausingEpisode(self._generator, self._tokenizer, like, pick.prompt.source, record)
            for record in records
        ]
        work = self._worker.play(pick, [episode.drive for episode in episodes])
        return PlayedGroup(self._generator.lasting_task(work), episodes)

    async def _own_results(self) -> dict[int, Group]:
        """This rank's groups that have ended since the last gathering, by their place."""
        results = {
            at: group.played.result()
            for at, group in enumerate(self._groups)
            if group.played and group.ended and group.result is None
        }
        return dict(zip(results, await all_of(results.values()), strict=True))

    def _top_up(self, step: _Step) -> None:
        """A new group goes to the rank that plays the fewest of its source, and then of all."""
        ranks = range(dist.get_world_size())
        of_all = Counter(group.rank for group in self._groups if not group.ended)
        for name, choice in step.choices.items():
            groups = self._carried[name].groups
            of_source = Counter(group.rank for group in groups if not group.ended)
            for pick in choice.to_begin():
                _, _, rank = min((of_source[rank], of_all[rank], rank) for rank in ranks)
                groups.append(GroupInFlight(pick, rank, step.version))
                of_source[rank] += 1
                of_all[rank] += 1
            self._check_concurrency(name, max(of_source.values(), default=0))

    def _check_concurrency(self, name: str, groups_on_a_rank: int) -> None:
        """A paused episode keeps its place, so one that waited for it would wait for ever."""
        source = self._sources[name]
        episodes = groups_on_a_rank * self._sampling.group_size
        if has_turns(source) and self._can_pause(name) and episodes >= source.data.concurrency:
            raise InputError(
                f"partial rollouts keep {episodes:,} episodes open on a rank, and need a place "
                f"for one more, but {key_of(name, 'concurrency')} is {source.data.concurrency:,}. "
                "Raise it, or lower sampling.in_flight"
            )

    # On the main thread

    def _gather(self, own: Mapping[int, Group]) -> None:
        results = {at: group for share in from_all_large(own) for at, group in share.items()}
        self._worker.add_model_rewards([results[at] for at in sorted(results)])
        groups = self._groups
        for at, result in results.items():
            groups[at].result = result
            groups[at].is_equal = self._sampling.dynamic and not differs(result)

    def _take(self, step: _Step) -> PartialDraw:
        sources = {}
        unfinished: list[UnfinishedGroup] = []
        for name, choice in step.choices.items():
            carried = self._carried[name]
            used = sorted(choice.taken(), key=lambda group: group.pick.position) + choice.dropped()
            gone = set(used)
            carried.groups[:] = [group for group in carried.groups if group not in gone]
            results = [(group.pick, group.result or []) for group in used]
            sources[name] = SourceDraw(choice.share, results, choice.begun)
            unfinished += [group.stored() for group in carried.groups]
            unfinished += [UnfinishedGroup(name, pick.position) for pick in carried.waiting]
        return PartialDraw(sources, tuple(unfinished), step.rounds)

    def _resume(self, step: _Step, stored: Sequence[UnfinishedGroup]) -> None:
        """Play the checkpoint's turns into new environments and agents."""
        too_old = 0
        for name, carried in self._carried.items():
            own = [(x, self._mix.pick_at(name, x.position)) for x in stored if x.source == name]
            begun = [
                GroupInFlight(pick, x.rank, x.version, x.ended, record=x.episodes)
                for x, pick in own
                if x.version is not None
            ]
            # Only other settings than the checkpoint's leave any group without room.
            fitting = set(step.choices[name].in_time(begun) if self._can_pause(name) else ())
            carried.groups += [group for group in begun if group in fitting]
            going_on = {group.pick.position for group in carried.groups}
            carried.waiting += [pick for _, pick in own if pick.position not in going_on]
            too_old += len(begun) - len(fitting)
            ranks = Counter(group.rank for group in carried.groups if not group.ended)
            self._check_concurrency(name, max(ranks.values(), default=0))
        say(f"going on with {len(self._groups)} unfinished group(s), from their turns so far")
        if too_old:
            say(f"{too_old} more cannot go on under these settings, and begin again")
        if lost := sorted({group.source for group in stored} - self._carried.keys()):
            names = ", ".join(name or "data.prompts" for name in lost)
            say(f"the unfinished groups of {names} are left out, as the run has no such source")
        self._gather(self._worker.run(step.version, functools.partial(self._replay, step))())
        own_restarts = [
            group.pick.prompt.source
            for group in self._groups
            for episode in (group.played.episodes if group.played else ())
            if episode.has_restarted
        ]
        if restarts := sorted(place for some in from_all(own_restarts) for place in some):
            say(
                f"{len(restarts)} unfinished episode(s) begin again, such as one of {restarts[0]}: "
                "the environment, the agent or the settings gave another turn than before the "
                "checkpoint. So from here the run differs from an unbroken one"
            )
