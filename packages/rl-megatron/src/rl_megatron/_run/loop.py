"""The loop of `train`, on every rank."""

from collections.abc import Iterator
from contextlib import suppress

import torch.distributed as dist
from tqdm import tqdm

from rl_megatron._config import RunConfig
from rl_megatron._dist.agree import is_shared
from rl_megatron._dist.signals import stopped_by
from rl_megatron._dist.watch import now_doing
from rl_megatron._episodes.feed import Feed
from rl_megatron._logs.console import say
from rl_megatron._run.lag import Schedule
from rl_megatron._run.run import Run

Metrics = dict[str, float]


def run_loop(config: RunConfig, run: Run, episodes: Feed) -> list[Metrics]:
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
    for step, reward in run.retention.rewards.items():
        say(f"kept {run.folder.checkpoint(step)} for its eval_reward of {reward:.3f}")
    return history


def _steps(config: RunConfig, run: Run, episodes: Feed) -> Iterator[Metrics]:
    """Draw, update, evaluate, log and save. A resumed run may begin with an evaluation."""
    trainer = run.trainer
    schedule = Schedule(run, episodes, config.sampling.lag)
    before: Metrics = {}  # the evaluation of step 0, which has no row of its own

    def is_due(every: int) -> bool:
        return trainer.step % every == 0 or trainer.step >= config.steps

    def evaluation() -> Metrics:
        if not (episodes.has_held_out and is_due(config.eval_every)):
            return {}
        now_doing(f"evaluating step {trainer.step}")
        schedule.catch_up()
        found = episodes.evaluate(trainer.step)
        run.reporter.log_held_out(trainer.step, found.metrics, found.rows)
        return found.for_the_step

    if trainer.step == 0:
        before = evaluation()
    drawn_for = trainer.step
    try:
        while trainer.step < config.steps or run.pending_log:
            if not run.pending_log:
                if number := run.begin_step():
                    schedule.catch_up()
                    raise stopped_by(number)
                now_doing(f"sampling and scoring for step {trainer.step + 1}")
                drawn_for = trainer.step + 1
                run.update(schedule.next_step(), before)
                before = {}
            yield run.report(evaluation() | schedule.waits())
            # A checkpoint must hold the draw under way, as the weights that began it will be gone.
            if is_due(config.save_every) or run.retention.wants(trainer.step):
                schedule.catch_up()
                run.save(is_last=trainer.step >= config.steps)
    except Exception as error:
        # The weights that began the draw under way are gone, so the failure's save needs its
        # episodes. After a failed update they are not gone, and a resume draws it again.
        if is_shared(error) and trainer.step == drawn_for:
            with suppress(Exception):
                schedule.catch_up()
        raise
