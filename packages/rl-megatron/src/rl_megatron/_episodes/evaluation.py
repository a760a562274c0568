"""Held-out prompts: the mean reward and pass@k, with standard errors, for each data source."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from rl_megatron._config import RunConfig
from rl_megatron._dist.agree import from_all
from rl_megatron._episodes.inputs import BySource
from rl_megatron._episodes.mix import Pick
from rl_megatron._episodes.rows import Row, split_by_source
from rl_megatron._episodes.worker import Group, RolloutWorker, episodes_of, truncated_share
from rl_megatron._logs.console import say


@dataclass(frozen=True)
class Evaluation:
    """The held-out prompts' results at one step."""

    metrics: dict[str, float]
    rows: list[Row]  # for eval_samples.jsonl
    for_the_step: dict[str, float]  # what goes into a row of metrics.jsonl


def play_held_out(
    config: RunConfig, worker: RolloutWorker, prompts: BySource, step: int
) -> list[Group]:
    """A group for each prompt. Every evaluation of a run has the same seeds."""
    size = config.eval_answers
    temperature = config.eval_temperature
    if temperature is None:
        temperature = config.temperature if size > 1 else 0
    # Counts below zero, so that an environment's seeds are never those of training.
    picks = [
        Pick(source, prompt, count)
        for source, own in prompts.items()
        for count, prompt in enumerate(own, -len(own))
    ]
    groups = worker.start(step, picks, size, temperature)()
    worker.tell_faults(f"step {step}, held out", episodes_of(groups))
    return groups


def rewards_of(group: Group) -> list[float]:
    return [one.episode.reward for one in group if one.episode.reward is not None]


def by_source(groups: Sequence[Group], pass_reward: float) -> dict[str, dict[str, float]]:
    """The figures of all the prompts, under "", and of each source and `data_source`."""
    parts = split_by_source((group[0].source, group[0].episode.prompt, group) for group in groups)
    return {name: _figures(own, pass_reward) for name, own in {"": groups, **parts}.items()}


def held_out_metrics(groups: Sequence[Group], pass_reward: float) -> dict[str, float]:
    return {
        f"eval_{name}{'/' if source else ''}{source}": value
        for source, figures in by_source(groups, pass_reward).items()
        for name, value in figures.items()
        if name != "prompts"
    }


def timed(step: int, metrics: dict[str, float], rows: list[Row], started: float) -> Evaluation:
    """With the time taken. Step 0 has no row, so its metrics go into the next as `*_before`."""
    seconds = max(from_all(time.perf_counter() - started))
    if step:
        return Evaluation(metrics, rows, metrics | {"eval_seconds": seconds})
    if first := next(iter(metrics), None):
        say(f"step 0: {first} {metrics[first]:.3f}")
    parts = {name: name.partition("/") for name in metrics}
    before = {
        f"{base}_before{slash}{source}": metrics[name]
        for name, (base, slash, source) in parts.items()
    }
    return Evaluation(metrics, rows, before | {"eval_before_seconds": seconds})


def pass_at(k: int, answers: int, passed: int) -> float:
    """The chance that some of `k` answers, drawn from these without replacement, has passed."""
    k = min(k, answers)
    return 1 - math.comb(answers - passed, k) / math.comb(answers, k)


def _figures(groups: Sequence[Group], pass_reward: float) -> dict[str, float]:
    """Each is a mean over prompts, as the answers to one prompt are not independent."""
    rewards = list(filter(None, map(rewards_of, groups)))
    values = {"reward": [statistics.fmean(some) for some in rewards]}
    size = len(groups[0])
    for k in sorted({size, *(1 << power for power in range(size.bit_length()))}):
        values[f"pass_at_{k}"] = [
            pass_at(k, len(some), sum(reward >= pass_reward for reward in some)) for some in rewards
        ]
    figures = {}
    for name, each in values.items():
        figures[name] = statistics.fmean(each) if each else math.nan
        if len(each) > 1:
            figures[f"{name}_se"] = statistics.stdev(each) / math.sqrt(len(each))
    return figures | {"truncated": truncated_share(groups), "prompts": len(rewards)}
