"""The loop of `train`, on every rank."""

from collections.abc import Iterator

import torch.distributed as dist
from tqdm import tqdm

from rl_megatron._algorithm.ppo import Metrics
from rl_megatron._config import RunConfig
from rl_megatron._errors import RunError
from rl_megatron._generate.sources import SourceFailed
from rl_megatron._run.episodes import EpisodeSource
from rl_megatron._run.lag import Schedule
from rl_megatron._run.run import Run, say


def run_loop(config: RunConfig, run: Run, episodes: EpisodeSource) -> list[Metrics]:
    """Make the run's remaining steps, and return their metrics."""
    history: list[Metrics] = []
    hidden = True if dist.get_rank() else None  # None: shown on a terminal only
    try:
        with tqdm(total=config.steps, initial=run.trainer.step, unit="step", disable=hidden) as bar:
            for metrics in _steps(config, run, episodes):
                history.append(metrics)
                bar.update()
    except SourceFailed as error:
        if not history:
            raise
        run.save()
        raise RunError(f"{error}\nStep {run.trainer.step} is saved; go on with --resume") from None
    if history:
        say(f"saved the model to {run.folder.model}")
    else:
        say(f"the run has made its {config.steps} steps; raise --steps to go on")
    return history


def _steps(config: RunConfig, run: Run, episodes: EpisodeSource) -> Iterator[Metrics]:
    """Draw, update, evaluate, log and save."""
    trainer, schedule, before = run.trainer, Schedule(run, episodes, config.sampling.lag), {}
    if episodes.has_held_out and trainer.step == 0:
        before = {"eval_reward_before": episodes.evaluate(0)}
        say(f"step 0: eval_reward {before['eval_reward_before']:.3f}")

    def is_due(every: int) -> bool:
        return trainer.step % every == 0 or trainer.step == config.steps

    while trainer.step < config.steps:
        drawn = schedule.next_step()
        if config.save_rollouts:
            run.save_rollouts(drawn.samples)
        metrics, before, failure = trainer.update(drawn.samples) | drawn.metrics | before, {}, None
        try:
            if episodes.has_held_out and is_due(config.eval_every):
                schedule.catch_up()
                metrics["eval_reward"] = episodes.evaluate(trainer.step)
        except SourceFailed as error:
            failure = error  # the step was made, so it is logged first
        metrics |= schedule.waits()
        run.report(metrics, drawn.rows)
        yield metrics
        if failure is not None:
            raise failure
        if is_due(config.save_every):
            schedule.catch_up()
            run.save()
