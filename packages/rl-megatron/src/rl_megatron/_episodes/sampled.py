"""From played episodes to a step's samples, its rows of `samples.jsonl` and its metrics."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from rl_envs import Episode, Task, summarize
from rl_megatron._algorithm.recipe import Metrics
from rl_megatron._config import RunConfig, Sampling
from rl_megatron._config.algorithm import needs_rewards
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all
from rl_megatron._episodes.dynamic import Choice, begin_choice
from rl_megatron._episodes.evaluation import Evaluation, held_out_metrics, play_held_out, timed
from rl_megatron._episodes.feed import Feed
from rl_megatron._episodes.player import Group, Played, Player, episodes_of, truncated_share
from rl_megatron._episodes.rows import SAMPLE_COUNT, origin
from rl_megatron._episodes.task import UNSCORED, Inputs, prompt_at
from rl_megatron._errors import InputError
from rl_megatron._generate.sources import Source
from rl_megatron._logs.console import say
from rl_megatron._store.ahead import Drawn

_FAULTS = ("no_verdict", "errors", "timeouts")


EpisodeSource = Feed


class SampledEpisodes(Feed):
    """The policy's own answers."""

    def __init__(self, config: RunConfig, inputs: Inputs, task: Task, source: Source) -> None:
        self._config, self._inputs = config, inputs
        self._player, self._useful_share = Player(config, inputs, task, source), 1.0
        self.has_held_out = bool(inputs.held_out)

    def draw(self, version: int, step: int, prompts_drawn: int) -> Callable[[], Drawn]:
        config, player = self._config, self._player

        def begin(start: int, stop: int) -> Callable[[], list[Group]]:
            return player.start(
                version,
                range(prompts_drawn + start, prompts_drawn + stop),
                lambda count: prompt_at(self._inputs.prompts, config, count),
                config.sampling.group_size,
                config.temperature,
            )

        player.busy_seconds = 0.0
        finish = begin_choice(config.sampling, begin, self._useful_share)
        if not player.runs_beside_training:
            choice = finish()  # now, since an update would change the weights between two rounds
            return lambda: self._drawn(version, step, choice)

        def wait() -> Drawn:
            choice = finish()
            # Only a first round overlaps with training, so it had better be large enough.
            self._useful_share = len(choice.kept) / len(choice.used)
            return self._drawn(version, step, choice)

        return wait

    def evaluate(self, step: int) -> Evaluation:
        started = time.perf_counter()
        groups = play_held_out(self._config, self._player, self._inputs.held_out, step)
        rows = [
            {"step": step} | episode_row(at, one, self._player.has_turns)
            for at, group in enumerate(groups)
            for one in group
        ]
        return timed(step, held_out_metrics(groups, self._config.eval_pass_reward), rows, started)

    def take_idle(self) -> float:
        idle, self._player.idle_seconds = self._player.idle_seconds, 0.0
        return idle

    def _drawn(self, version: int, step: int, choice: Choice) -> Drawn:
        sampling = self._config.sampling
        played = [(at, one) for at, group in enumerate(choice.kept) for one in group]
        samples = [
            sample
            for rollout, (group, one) in enumerate(played)
            for sample in _samples(one, sampling, group, rollout)
        ]
        if not samples:
            raise InputError(
                f"step {step}: no episode has a reward, so there is nothing to train on. "
                f"The first: {_why_unscored(played[0][1].episode)}"
            )
        self._player.tell_faults(f"step {step}", episodes_of(choice.used))
        if choice.lacking:
            say(
                f"step {step}: only {len(choice.kept) - choice.lacking} of {len(choice.used)} "
                "groups have rewards that differ, and sampling.dynamic_limit is reached; "
                f"{choice.lacking} with equal rewards fill the step"
            )
        rows = [episode_row(at, one, self._player.has_turns, sampling) for at, one in played]
        return Drawn(version, len(choice.used), samples, rows, self._metrics(choice))

    def _metrics(self, choice: Choice) -> Metrics:
        sampling, kept, used = self._config.sampling, *map(episodes_of, (choice.kept, choice.used))
        has_several, faults = any(len(episode.rewards) > 1 for episode in kept), summarize(used)
        metrics = {
            name: value
            for name, value in summarize(kept).items()
            if (has_several if name.startswith("reward/") else self._player.has_turns)
        }
        metrics |= {name: faults[name] for name in _FAULTS}
        metrics["truncated"] = truncated_share(choice.used)
        lengths = [sum(one.answer_lengths) for group in choice.kept for one in group]
        metrics["response_length"] = statistics.fmean(lengths)
        if sampling.group_size > 1:
            metrics["identical_groups"] = statistics.fmean(map(_is_identical, choice.used))
        if sampling.dynamic:
            metrics |= {"drawn_prompts": len(choice.used), "drawn_reward": _mean_reward(used)}
        if sampling.overlong_tokens:
            scored = [one for group in choice.kept for one in group if one.samples]
            penalties = [overlong_penalty(one, sampling) for one in scored]
            metrics["overlong_penalty"] = statistics.fmean(penalties)
        if not needs_rewards(self._config.algorithm) and UNSCORED not in kept[0].rewards:
            metrics["reward"] = _mean_reward(kept)
        return metrics | {"sample_seconds": max(from_all(self._player.busy_seconds))}


def overlong_penalty(played: Played, sampling: Sampling) -> float:
    """It rises in a line from 0, over the last `overlong_tokens` that an answer may have."""
    free = sampling.max_new_tokens - sampling.overlong_tokens
    excess = max(played.answer_lengths, default=0) - free
    return sampling.overlong_penalty * excess / sampling.overlong_tokens if excess > 0 else 0.0


def episode_row(
    group: int, played: Played, has_turns: bool, sampling: Sampling | None = None
) -> dict[str, Any]:
    """A line of `samples.jsonl`. With `sampling`, it is of an episode that is trained on."""
    episode = played.episode
    row: dict[str, Any] = {
        "group_index": group,
        **origin(episode.prompt),
        "prompt": episode.prompt.content,
        "label": episode.prompt.label,
        "response": episode.response,
        "reward": None if UNSCORED in episode.rewards else episode.reward,
        "tokens": sum(played.answer_lengths),
        "truncated": played.is_truncated,
        "advantage": None,
    }
    if sampling is not None:
        row[SAMPLE_COUNT] = len(played.samples)
    if sampling is not None and sampling.overlong_tokens:
        row["overlong_penalty"] = overlong_penalty(played, sampling)
    if len(episode.rewards) > 1:
        row["rewards"] = episode.rewards
    if episode.error is not None:
        row["error"] = episode.error
    if has_turns:
        row |= {"turns": episode.turns, "ended": episode.ended, "messages": episode.messages}
    return row


def _samples(played: Played, sampling: Sampling, group: int, rollout: int) -> list[Sample]:
    if played.episode.reward is None:
        return []
    is_masked = sampling.mask_truncated and played.is_truncated
    reward = played.episode.reward
    if sampling.overlong_tokens:
        reward -= overlong_penalty(played, sampling)
    return [
        dataclasses.replace(
            sample,
            reward=reward,
            group_index=group,
            rollout_id=rollout if len(played.samples) > 1 else None,
            loss_mask=[0] * sample.response_length if is_masked else sample.loss_mask,
        )
        for sample in played.samples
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
