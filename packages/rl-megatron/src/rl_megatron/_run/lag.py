"""The schedule of a lag: step `n` trains on episodes from the weights after step `n - 1 - lag`.

So with a lag, training is off-policy by a number of updates that no timing can change.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from rl_megatron._dist.agree import from_all
from rl_megatron._episodes.feed import Feed
from rl_megatron._run.trainer import Trainer
from rl_megatron._store.ahead import StepData, with_unfinished
from rl_megatron._store.progress import Progress, Taken


class DataPosition(Protocol):
    """Where a `Run`, or a replay of one, stands in its data."""

    trainer: Trainer
    prompts_drawn: int
    progress: Progress
    ahead: list[StepData]


def _taken(drawn: StepData) -> dict[str, Taken]:
    """The episodes in a checkpoint of version 2 or 3 have only a count, of their one source."""
    return drawn.taken or {"": Taken(positions=drawn.prompts, results=[])}


class Schedule:
    """Keeps `run.ahead` filled. At most one draw is under way, and it is the last in line."""

    def __init__(self, run: DataPosition, episodes: Feed, lag: int) -> None:
        self._run = run
        self._episodes = episodes
        self._lag = lag
        self._under_way: Callable[[], StepData] | None = None
        self._waited = 0.0
        self._step_began = time.perf_counter()

    def next_step(self) -> StepData:
        """Start whatever the present weights must draw, and give the coming update's data."""
        run = self._run
        version = run.trainer.step
        self._step_began = time.perf_counter()
        with self._waiting():
            self._finish()
            while len(run.ahead) + bool(self._under_way) <= self._lag:
                self._finish()
                progress = with_unfinished(run.progress.moved(map(_taken, run.ahead)), run.ahead)
                step = version + 1 + len(run.ahead)
                # An older version is due only if a stop has cost the run the draw under way.
                due = max(0, step - 1 - self._lag)
                is_kept = due < version and self._episodes.recall_weights(due)
                self._under_way = self._episodes.draw(due if is_kept else version, step, progress)
            if not run.ahead:
                self._finish()
        drawn = run.ahead.pop(0)
        run.prompts_drawn += drawn.prompts
        run.progress = with_unfinished(run.progress.after(_taken(drawn)), [drawn])
        lag = {"lag": version - drawn.version} if self._lag or version > drawn.version else {}
        rows = [{"step": version + 1} | row for row in drawn.rows]
        return replace(drawn, rows=rows, metrics=drawn.metrics | lag)

    def catch_up(self) -> None:
        """Wait for the draw under way, as an evaluation or a checkpoint must."""
        with self._waiting():
            self._finish()

    def waits(self) -> dict[str, float]:
        """How long each side has waited for the other since the last call, and this step's time."""
        own = self._waited, self._episodes.take_idle(), time.perf_counter() - self._step_began
        trainer, sampler, step = zip(*from_all(own), strict=True)
        self._waited = 0.0
        # A rank that came early has also waited for the others, so the least is the true wait.
        return {
            "trainer_wait_seconds": min(trainer),
            "sampler_wait_seconds": min(sampler),
            "step_seconds": max(step),
        }

    def _finish(self) -> None:
        finish, self._under_way = self._under_way, None
        if finish is not None:
            self._run.ahead.append(finish())

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._waited += time.perf_counter() - started
