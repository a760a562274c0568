"""The loop of `train`, on every rank."""

from collections.abc import Iterator

import torch.distributed as dist
from tqdm import tqdm

from rl_megatron._algorithm.recipe import Metrics
from rl_megatron._config import RunConfig
from rl_megatron._dist.signals import stopped_by
from rl_megatron._dist.watch import now_doing
from rl_megatron._episodes.sampled import EpisodeSource
from rl_megatron._logs.console import say
from rl_megatron._run.lag import Schedule
from rl_megatron._run.run import Run


def run_loop(config: RunConfig, run: Run, episodes: EpisodeSource) -> list[Metrics]:
    """Make the run's remaining steps, and return their metrics."""
    history: list[Metrics] = []
    hidden = True if dist.get_rank() else None  # None: shown on a terminal only
    with tqdm(total=config.steps, initial=run.trainer.step, unit="step", disable=hidden) as bar:
        for metrics in _steps(config, run, episodes):
            history.append(metrics)
            bar.update()
    run.finish_saving()
    if history:
        say(f"saved the model to {run.folder.model}")
    else:
        say(f"the run has made its {config.steps} steps; raise --steps to go on")
    for step, reward in run.keeping.rewards.items():
        say(f"kept {run.folder.checkpoint(step)} for its eval_reward of {reward:.3f}")
    return history


def _steps(config: RunConfig, run: Run, episodes: EpisodeSource) -> Iterator[Metrics]:
    """Draw, update, evaluate, log and save. A resumed run may begin with an evaluation."""
    trainer, schedule, before = run.trainer, Schedule(run, episodes, config.sampling.lag), {}

    def is_due(every: int) -> bool:
        return trainer.step % every == 0 or trainer.step >= config.steps

    def evaluation() -> Metrics:
        if not (episodes.has_held_out and is_due(config.eval_every)):
            return {}
        now_doing(f"evaluating step {trainer.step}")
        schedule.catch_up()
        return episodes.evaluation(trainer.step)

    if trainer.step == 0:
        before = evaluation()
    while trainer.step < config.steps or run.unlogged:
        if not run.unlogged:
            if number := run.told_to_stop():
                schedule.catch_up()
                raise stopped_by(number)
            now_doing(f"sampling and scoring for step {trainer.step + 1}")
            drawn = schedule.next_step()
            run.update(drawn.samples, drawn.metrics | before, drawn.rows)
            before = {}
        yield run.report(evaluation() | schedule.waits())
        if is_due(config.save_every) or run.keeping.wants(trainer.step):
            schedule.catch_up()
            run.save()
