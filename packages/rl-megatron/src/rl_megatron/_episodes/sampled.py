"""From finished episodes to a step's samples, its rows of `samples.jsonl` and its metrics."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from rl_envs import Episode, Task, summarize
from rl_megatron._config import RunConfig, Sampling
from rl_megatron._config.algorithm import needs_of
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all
from rl_megatron._episodes.dynamic import Selection, begin_selection
from rl_megatron._episodes.evaluation import Evaluation, held_out_metrics, play_held_out, timed
from rl_megatron._episodes.feed import Feed
from rl_megatron._episodes.rows import SAMPLE_COUNT, extra_of, origin
from rl_megatron._episodes.task import UNSCORED, Inputs, prompt_at
from rl_megatron._episodes.worker import (
    FinishedEpisode,
    Group,
    RolloutWorker,
    episodes_of,
    truncated_share,
)
from rl_megatron._errors import InputError
from rl_megatron._generate.driver import GeneratorDriver
from rl_megatron._logs.console import say
from rl_megatron._store.ahead import StepData

_FAULTS = ("no_verdict", "errors", "timeouts")


class SampledEpisodes(Feed):
    """The policy's own answers."""

    def __init__(
        self, config: RunConfig, inputs: Inputs, task: Task, generator: GeneratorDriver
    ) -> None:
        self._config = config
        self._inputs = inputs
        self._needs = needs_of(config.algorithm)
        self._worker = RolloutWorker(config, inputs, task, generator)
        self._useful_share = 1.0  # of the groups, in dynamic sampling
        self.has_held_out = bool(inputs.held_out)

    def draw(self, version: int, step: int, prompts_drawn: int) -> Callable[[], StepData]:
        config = self._config
        worker = self._worker

        def begin(start: int, stop: int) -> Callable[[], list[Group]]:
            return worker.start(
                version,
                range(prompts_drawn + start, prompts_drawn + stop),
                lambda count: prompt_at(self._inputs.prompts, config, count),
                config.sampling.group_size,
                config.temperature,
            )

        worker.busy_seconds = 0.0
        finish = begin_selection(config.sampling, begin, self._useful_share)
        if not worker.runs_beside_training:
            selection = finish()  # now, since an update would change the weights between two rounds
            return lambda: self._drawn(version, step, selection)

        def wait() -> StepData:
            selection = finish()
            # Only a first round overlaps with training, so it had better be large enough.
            self._useful_share = len(selection.kept) / len(selection.used)
            return self._drawn(version, step, selection)

        return wait

    def evaluate(self, step: int) -> Evaluation:
        started = time.perf_counter()
        groups = play_held_out(self._config, self._worker, self._inputs.held_out, step)
        rows = [
            {"step": step} | episode_row(at, one, self._worker.has_turns)
            for at, group in enumerate(groups)
            for one in group
        ]
        return timed(step, held_out_metrics(groups, self._config.eval_pass_reward), rows, started)

    def take_idle(self) -> float:
        idle, self._worker.idle_seconds = self._worker.idle_seconds, 0.0
        return idle

    def _drawn(self, version: int, step: int, selection: Selection) -> StepData:
        sampling = self._config.sampling
        episodes = [(at, one) for at, group in enumerate(selection.kept) for one in group]
        samples = [
            sample
            for rollout, (group, one) in enumerate(episodes)
            for sample in _samples(one, sampling, group, rollout, self._needs.columns)
        ]
        if not samples:
            raise InputError(
                f"step {step}: no episode has a reward, so there is nothing to train on. "
                f"The first: {_why_unscored(episodes[0][1].episode)}"
            )
        self._worker.tell_faults(f"step {step}", episodes_of(selection.used))
        if selection.lacking:
            say(
                f"step {step}: only {len(selection.kept) - selection.lacking} of "
                f"{len(selection.used)} groups have rewards that differ, and "
                f"sampling.dynamic_limit is reached; "
                f"{selection.lacking} with equal rewards fill the step"
            )
        rows = [episode_row(at, one, self._worker.has_turns, sampling) for at, one in episodes]
        return StepData(version, len(selection.used), samples, rows, self._metrics(selection))

    def _metrics(self, selection: Selection) -> dict[str, float]:
        sampling = self._config.sampling
        kept, used = episodes_of(selection.kept), episodes_of(selection.used)
        has_several = any(len(episode.rewards) > 1 for episode in kept)
        faults = summarize(used)
        metrics = {
            name: value
            for name, value in summarize(kept).items()
            if (has_several if name.startswith("reward/") else self._worker.has_turns)
        }
        metrics |= {name: faults[name] for name in _FAULTS}
        metrics["truncated"] = truncated_share(selection.used)
        lengths = [sum(one.answer_lengths) for group in selection.kept for one in group]
        metrics["response_length"] = statistics.fmean(lengths)
        if sampling.group_size > 1:
            metrics["identical_groups"] = statistics.fmean(map(_is_identical, selection.used))
        if sampling.dynamic:
            metrics |= {"drawn_prompts": len(selection.used), "drawn_reward": _mean_reward(used)}
        if sampling.overlong_tokens:
            scored = [one for group in selection.kept for one in group if one.samples]
            penalties = [overlong_penalty(one, sampling) for one in scored]
            metrics["overlong_penalty"] = statistics.fmean(penalties)
        if not self._needs.rewards and UNSCORED not in kept[0].rewards:
            metrics["reward"] = _mean_reward(kept)
        return metrics | {"sample_seconds": max(from_all(self._worker.busy_seconds))}


def overlong_penalty(finished: FinishedEpisode, sampling: Sampling) -> float:
    """It rises in a line from 0, over the last `overlong_tokens` that an answer may have."""
    free = sampling.max_new_tokens - sampling.overlong_tokens
    excess = max(finished.answer_lengths, default=0) - free
    return sampling.overlong_penalty * excess / sampling.overlong_tokens if excess > 0 else 0.0


def episode_row(
    group: int, finished: FinishedEpisode, has_turns: bool, sampling: Sampling | None = None
) -> dict[str, Any]:
    """A line of `samples.jsonl`. With `sampling`, it is of an episode that is trained on."""
    episode = finished.episode
    row: dict[str, Any] = {
        "group_index": group,
        **origin(episode.prompt),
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
    if sampling is not None and sampling.overlong_tokens:
        row["overlong_penalty"] = overlong_penalty(finished, sampling)
    if len(episode.rewards) > 1:
        row["rewards"] = episode.rewards
    if episode.error is not None:
        row["error"] = episode.error
    if has_turns:
        row |= {"turns": episode.turns, "ended": episode.ended, "messages": episode.messages}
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
            extra=extra,
            group_index=group,
            rollout_id=rollout if len(finished.samples) > 1 else None,
            loss_mask=[0] * sample.response_length if is_masked else sample.loss_mask,
        )
        for sample in finished.samples
    ]


def _is_identical(group: Group) -> bool:
    """Whether the model wrote the same text in all of a group's episodes, in every turn."""
    texts = {
        tuple(m["content"] for m in one.episode.messages if m["role"] == "assistant")
        for one in group
    }
    return len(texts) == 1


def _mean_reward(episodes: Sequence[Episode]) -> float:
    return statistics.fmean(episode.reward for episode in episodes if episode.reward is not None)


def _why_unscored(episode: Episode) -> str:
    cause = "a reward was None" if episode.turns else "its opening does not fit the model's context"
    return episode.error or f"{episode.prompt.source}: {cause}"
