"""From finished episodes to a step's samples, its rows of `samples.jsonl` and its metrics."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rl_envs import Episode, Task
from rl_megatron._config import RunConfig, Sampling
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.sources import source_configs
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all
from rl_megatron._episodes.dynamic import Selection, begin_selection, select
from rl_megatron._episodes.evaluation import (
    Evaluation,
    held_out_metrics,
    play_held_out,
    rewards_of,
    timed,
)
from rl_megatron._episodes.feed import Feed
from rl_megatron._episodes.inputs import Inputs
from rl_megatron._episodes.mix import Mix, Pick, record_of
from rl_megatron._episodes.partial.rounds import PartialDraw, PartialRollouts
from rl_megatron._episodes.rows import SAMPLE_COUNT, extra_of, origin
from rl_megatron._episodes.step_metrics import (
    mean_reward,
    overlong_penalty,
    staleness,
    step_metrics,
)
from rl_megatron._episodes.task import UNSCORED
from rl_megatron._episodes.worker import FinishedEpisode, Group, RolloutWorker, episodes_of
from rl_megatron._errors import InputError
from rl_megatron._generate.driver import GeneratorDriver
from rl_megatron._logs.console import say
from rl_megatron._store.ahead import StepData
from rl_megatron._store.progress import Progress, Taken


class SampledEpisodes(Feed):
    """The policy's own answers."""

    def __init__(
        self,
        config: RunConfig,
        inputs: Inputs,
        tasks: Mapping[str, Task],
        generator: GeneratorDriver,
    ) -> None:
        self._config = config
        self._inputs = inputs
        self._generator = generator
        self._needs = needs_of(config.algorithm)
        self._sources = source_configs(config)
        self._samplings = {name: source.sampling for name, source in self._sources.items()}
        self._mix = Mix(config, inputs.prompts)
        self._worker = RolloutWorker(config, inputs, tasks, generator)
        self._useful_shares: dict[str, float] = {}  # of each source's groups, in dynamic sampling
        self._partial: PartialRollouts | None = None
        self.has_held_out = bool(inputs.held_out)

    def draw(self, version: int, step: int, progress: Progress) -> Callable[[], StepData]:
        self._worker.busy_seconds = 0.0
        self._generator.take_metrics()  # those of an evaluation are dropped
        # A checkpoint's unfinished groups are finished even if partial rollouts are now off.
        if self._config.sampling.round_tokens or progress.unfinished:
            return self._draw_partial(version, step, progress)
        return self._draw_whole(version, step, progress)

    def _draw_whole(self, version: int, step: int, progress: Progress) -> Callable[[], StepData]:
        config = self._config
        worker = self._worker
        shares = self._mix.shares(step)
        coming = {source: self._mix.coming(source, progress) for source in shares}
        begun: dict[str, list[Pick]] = {source: [] for source in shares}

        def begin(sizes: Mapping[str, int]) -> Callable[[], list[Group]]:
            picks = [x for name in sizes for x in itertools.islice(coming[name], sizes[name])]
            for pick in picks:
                begun[pick.source].append(pick)
            return worker.start(version, picks, config.sampling.group_size, config.temperature)

        def drawn(selections: Mapping[str, Selection]) -> StepData:
            # Picks past the groups that were used leave no trace, as their number may vary.
            picks = {name: begun[name][: len(each.used)] for name, each in selections.items()}
            used = {name: zip(picks[name], selections[name].used, strict=True) for name in picks}
            return self._drawn(version, step, progress, selections, picks, used)

        finish = begin_selection(config.sampling, shares, begin, self._useful_shares)
        if not worker.runs_beside_training:
            selections = finish()  # now, since an update would change the weights between rounds
            return lambda: drawn(selections)

        def wait() -> StepData:
            selections = finish()
            # Only a first round overlaps with training, so it had better be large enough.
            self._useful_shares |= {k: len(v.kept) / len(v.used) for k, v in selections.items()}
            return drawn(selections)

        return wait

    def _draw_partial(self, version: int, step: int, progress: Progress) -> Callable[[], StepData]:
        inputs = self._inputs
        self._partial = self._partial or PartialRollouts(
            self._config,
            list(inputs.prompts),
            self._mix,
            self._worker,
            self._generator,
            inputs.tokenizer,
        )

        def drawn(found: PartialDraw) -> StepData:
            selections = {}
            for name, source in found.sources.items():
                if groups := [group for _, group in source.used]:
                    each = Selection(groups, groups)
                    if self._config.sampling.dynamic:
                        each = dataclasses.replace(select(groups, source.share), used=groups)
                    selections[name] = each
            begun = {name: source.begun for name, source in found.sources.items()}
            used = {name: source.used for name, source in found.sources.items()}
            data = self._drawn(version, step, progress, selections, begun, used)
            kept = [group for each in selections.values() for group in each.kept]
            metrics = data.metrics | staleness(kept, step) | {"rounds": found.rounds}
            return dataclasses.replace(data, metrics=metrics, unfinished=found.unfinished)

        finish = self._partial.draw(version, step, progress)
        if not self._worker.runs_beside_training:
            found = finish()  # now, since an update would change the weights between rounds
            return lambda: drawn(found)
        return lambda: drawn(finish())

    def recall_weights(self, version: int) -> bool:
        return self._generator.recall_weights(version)

    def close(self) -> None:
        if self._partial is not None:
            self._partial.close()

    def evaluate(self, step: int) -> Evaluation:
        started = time.perf_counter()
        groups = play_held_out(self._config, self._worker, self._inputs.held_out, step)
        rows = [
            {"step": step} | episode_row(at, one)
            for at, group in enumerate(groups)
            for one in group
        ]
        return timed(step, held_out_metrics(groups, self._config.eval_pass_reward), rows, started)

    def take_idle(self) -> float:
        idle, self._worker.idle_seconds = self._worker.idle_seconds, 0.0
        return idle

    def _taken(
        self, begun: Sequence[Pick], used: Iterable[tuple[Pick, Group]], start: int
    ) -> Taken:
        results = []
        for pick, group in used if self._needs.rewards else ():
            if rewards := rewards_of(group):
                results.append((pick.key, record_of(pick, rewards, self._config.eval_pass_reward)))
        return Taken(positions=begun[-1].position + 1 - start if begun else 0, results=results)

    def _drawn(
        self,
        version: int,
        step: int,
        progress: Progress,
        selections: Mapping[str, Selection],
        begun: Mapping[str, Sequence[Pick]],
        ended: Mapping[str, Iterable[tuple[Pick, Group]]],
    ) -> StepData:
        """`begun` are each source's new prompts, and `ended` the groups that its selection used."""
        # In a source's order, dropped and rested prompts count as taken too.
        taken = {
            name: self._taken(picks, ended[name], progress.positions.get(name, 0))
            for name, picks in begun.items()
        }
        samplings = self._samplings
        kept = [group for each in selections.values() for group in each.kept]
        used = [group for each in selections.values() for group in each.used]
        episodes = [(at, one) for at, group in enumerate(kept) for one in group]
        samples = [
            sample
            for rollout, (group, one) in enumerate(episodes)
            for sample in _samples(one, samplings[one.source], group, rollout, self._needs.columns)
        ]
        if not samples:
            raise InputError(
                f"step {step}: no episode has a reward, so there is nothing to train on. "
                f"The first: {_why_unscored(episodes[0][1].episode)}"
            )
        self._worker.tell_faults(f"step {step}", episodes_of(used))
        metrics = step_metrics(kept, used, samplings)
        for source, each in selections.items():
            if each.lacking:
                say(
                    f"step {step}: only {len(each.kept) - each.lacking} of {len(each.used)} groups "
                    + (f"from {source} " if source else "")
                    + "have rewards that differ, and sampling.dynamic_limit is reached; "
                    f"{each.lacking} with equal rewards fill the step"
                )
            if source and self._sources[source].data.skip_solved:
                rested = taken[source]["positions"] - len(begun[source])
                metrics[f"source/{source}/rested_prompts"] = rested
        positions = sum(each["positions"] for each in taken.values())
        if any(source.data.skip_solved for source in self._sources.values()):
            metrics["rested_prompts"] = positions - sum(map(len, begun.values()))
        if not self._needs.rewards:
            metrics |= mean_reward(kept, "reward")
        metrics |= self._generator.take_metrics()
        metrics["sample_seconds"] = max(from_all(self._worker.busy_seconds))
        rows = [episode_row(at, one, samplings[one.source]) for at, one in episodes]
        return StepData(version, positions, samples, rows, metrics, taken=taken)


def episode_row(
    group: int, finished: FinishedEpisode, sampling: Sampling | None = None
) -> dict[str, Any]:
    """A line of `samples.jsonl`. With `sampling`, it is of an episode that is trained on."""
    episode = finished.episode
    row: dict[str, Any] = {
        "group_index": group,
        **origin(finished.source, episode.prompt),
        "prompt": episode.prompt.content,
        "label": episode.prompt.label,
        "response": episode.response,
        "reward": None if UNSCORED in episode.rewards else episode.reward,
        "tokens": sum(finished.answer_lengths),
        "truncated": finished.is_truncated,
        "advantage": None,
    }
    if sampling is not None:
        row[SAMPLE_COUNT] = len(finished.samples)
    if sampling is not None and finished.versions:
        row["versions"] = [list(pair) for pair in finished.versions]
    if sampling is not None and sampling.overlong_tokens:
        row["overlong_penalty"] = overlong_penalty(finished, sampling)
    if len(episode.rewards) > 1:
        row["rewards"] = episode.rewards
    if episode.error is not None:
        row["error"] = episode.error
    if finished.has_turns:
        row |= {"turns": episode.turns, "ended": episode.ended, "messages": episode.messages}
    if finished.branches > 1:
        row["branches"] = finished.branches
    return row


def _samples(
    finished: FinishedEpisode, sampling: Sampling, group: int, rollout: int, columns: Sequence[str]
) -> list[Sample]:
    if finished.episode.reward is None:
        return []
    is_masked = sampling.mask_truncated and finished.is_truncated
    reward = finished.episode.reward
    extra = extra_of(finished.episode.prompt, columns)
    if sampling.overlong_tokens:
        reward -= overlong_penalty(finished, sampling)
    return [
        dataclasses.replace(
            sample,
            reward=reward,
            extra=(extra or {}) | dict(sample.extra) if sample.extra else extra,
            group_index=group,
            rollout_id=rollout if len(finished.samples) > 1 else None,
            loss_mask=[0] * sample.response_length if is_masked else sample.loss_mask,
        )
        for sample in finished.samples
    ]


def _why_unscored(episode: Episode) -> str:
    cause = "a reward was None" if episode.turns else "the agent never called the model at base_url"
    if not episode.turns and episode.ended == "long_observation":
        cause = "its opening does not fit the model's context"
    return episode.error or f"{episode.prompt.source}: {cause}"
