"""The metrics of a step's episodes: of all of them, and of each source's."""

import statistics
from collections.abc import Mapping, Sequence

from rl_envs import Episode, summarize
from rl_megatron._config import Sampling
from rl_megatron._episodes.rows import split_by_source
from rl_megatron._episodes.task import UNSCORED
from rl_megatron._episodes.worker import FinishedEpisode, Group, episodes_of, truncated_share

_FAULTS = ("no_verdict", "errors", "timeouts")


def overlong_penalty(finished: FinishedEpisode, sampling: Sampling) -> float:
    """It rises in a line from 0, over the last `overlong_tokens` that an answer may have."""
    free = sampling.max_new_tokens - sampling.overlong_tokens
    excess = max(finished.answer_lengths, default=0) - free
    return sampling.overlong_penalty * excess / sampling.overlong_tokens if excess > 0 else 0.0


def step_metrics(
    kept: Sequence[Group], used: Sequence[Group], samplings: Mapping[str, Sampling]
) -> dict[str, float]:
    """`kept` are the groups to train on, of those `used`. Each source has its `Sampling`."""
    metrics = _figures(kept, used, samplings)
    if rewards := [episode.reward for episode in episodes_of(kept) if _is_scored(episode)]:
        metrics["best_reward"] = max(reward for reward in rewards if reward is not None)
    kept_parts, used_parts = (
        split_by_source([(group[0].source, group[0].episode.prompt, group) for group in groups])
        for groups in (kept, used)
    )
    for name, own_used in used_parts.items():
        own = kept_parts.get(name, [])
        figures = {"prompts": len(own), **_trained_rewards(own, samplings)}
        figures |= _figures(own, own_used, samplings)
        metrics |= {f"source/{name}/{key}": value for key, value in figures.items()}
    return metrics


def mean_reward(groups: Sequence[Group], name: str) -> dict[str, float]:
    """As a metric, which is left out if no episode has a reward."""
    scored = filter(_is_scored, episodes_of(groups))
    rewards = [episode.reward for episode in scored if episode.reward is not None]
    return {name: statistics.fmean(rewards)} if rewards else {}


def staleness(kept: Sequence[Group], step: int) -> dict[str, float]:
    """How many updates old the sampled tokens of partial rollouts are, when `step` begins."""
    pairs = (pair for group in kept for one in group for pair in one.versions)
    if not (ages := [(step - 1 - version, tokens) for version, tokens in pairs]):
        return {}
    total = sum(tokens for _, tokens in ages)
    return {
        "staleness": sum(age * tokens for age, tokens in ages) / total,
        "staleness_max": max(age for age, _ in ages),
    }


def _figures(
    kept: Sequence[Group], used: Sequence[Group], samplings: Mapping[str, Sampling]
) -> dict[str, float]:
    sampling = samplings[used[0][0].source]  # sources differ only in their limits
    trained = [one for group in kept for one in group]
    has_several = any(len(one.episode.rewards) > 1 for one in trained)
    has_turns = any(one.has_turns for one in trained)
    metrics = {
        name: value
        for name, value in summarize(episodes_of(kept)).items()
        if (has_several if name.startswith("reward/") else has_turns)
    }
    faults = summarize(episodes_of(used))
    metrics |= {name: faults[name] for name in _FAULTS}
    metrics["truncated"] = truncated_share(used)
    if trained:
        metrics["response_length"] = statistics.fmean(sum(one.answer_lengths) for one in trained)
    if sampling.group_size > 1:
        metrics["identical_groups"] = statistics.fmean(map(_is_identical, used))
    if sampling.dynamic:
        metrics |= {"drawn_prompts": len(used), **mean_reward(used, "drawn_reward")}
    if sampling.overlong_tokens and (scored := [one for one in trained if one.samples]):
        penalties = [overlong_penalty(one, samplings[one.source]) for one in scored]
        metrics["overlong_penalty"] = statistics.fmean(penalties)
    return metrics


def _trained_rewards(kept: Sequence[Group], samplings: Mapping[str, Sampling]) -> dict[str, float]:
    """As the update reports them for the whole step: after any penalty."""
    every = (
        [
            one.episode.reward - overlong_penalty(one, samplings[one.source])
            for one in group
            if one.episode.reward is not None and _is_scored(one.episode)
        ]
        for group in kept
    )
    if not (groups := list(filter(None, every))):
        return {}
    return {
        "reward": statistics.fmean(reward for group in groups for reward in group),
        "equal_groups": statistics.fmean(len(set(group)) == 1 for group in groups),
    }


def _is_scored(episode: Episode) -> bool:
    return episode.reward is not None and UNSCORED not in episode.rewards


def _is_identical(group: Group) -> bool:
    """Whether the model wrote the same text in all of a group's episodes, in every turn."""
    texts = {
        tuple(m["content"] for m in one.episode.messages if m["role"] == "assistant")
        for one in group
    }
    return len(texts) == 1
