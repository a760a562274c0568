"""What `step` and `train` share on every rank: starting, reporting, saving and stopping."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from rl_megatron._algorithm.losses import CustomLoss
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist import signals
from rl_megatron._dist.agree import from_all, on_first_rank
from rl_megatron._dist.ranks import join
from rl_megatron._dist.shared_folder import check_shared
from rl_megatron._dist.watch import now_doing, watched
from rl_megatron._errors import Halt, Stopped
from rl_megatron._logs.console import Console, say
from rl_megatron._logs.loggers import JsonLines, Logger
from rl_megatron._run.numbers import Numbers
from rl_megatron._run.opening import describe_ahead, describe_run
from rl_megatron._run.saving import Saver
from rl_megatron._run.trainer import Trainer, trained_networks
from rl_megatron._store import checkpoint
from rl_megatron._store.ahead import Drawn, Unlogged, episode_files, read_episodes
from rl_megatron._store.dependencies import record
from rl_megatron._store.folder import RunFolder
from rl_megatron._store.keeping import Keeping
from rl_megatron._store.rollout_files import save_rollouts


@contextmanager
def start_run(
    config: TrainerConfig,
    out: Path,
    resume: bool | str | Path,
    overwrite: bool,
    loss: CustomLoss | None,
) -> Iterator["Run"]:
    """The block ends only once its last save is whole."""
    join(config.layout)
    with signals.listening(), watched(), closing(RunFolder(out)) as folder:
        check_shared(folder.path)
        on_first_rank(folder.lock)
        # Asked again under the lock, as another run may have written here since the first check.
        origin = on_first_rank(lambda: folder.starting_point(resume, overwrite))
        with closing(Run(config, folder, origin, loss)) as run:
            try:
                yield run
            except Halt as halt:
                raise run.halted(halt) from None
            except Exception:
                with suppress(Exception):  # the first failure is the one to name
                    run.finish_saving()
                raise
            run.finish_saving()


class Run:
    """A trainer with its folder and loggers.

    Attributes:
        ahead: The coming steps, as far as they are drawn.
        unlogged: The last step, between its update and its `report`.
    """

    def __init__(
        self,
        config: TrainerConfig,
        folder: RunFolder,
        origin: Path | None,
        loss: CustomLoss | None,
    ) -> None:
        self.trainer, self.folder, self.prompts_drawn = Trainer(config, loss=loss), folder, 0
        self.ahead: list[Drawn] = []
        self.unlogged: Unlogged | None = None
        self._config, self._networks = config, trained_networks(self.trainer)
        self._loggers: list[Logger] = [JsonLines(folder.path), Console(config)]
        self._depends_on, self.keeping = record(self._networks["policy"]), Keeping()
        say(describe_run(config, self._networks["policy"].ranks.device))
        self._numbers = Numbers(self._networks, 0) if origin is None else self._resume(origin)
        past = self.keeping
        if isinstance(config, RunConfig):
            keys = {"last": config.keep_last, "every": config.keep_every, "best": config.keep_best}
            self.keeping = self.keeping.model_copy(update=keys)
        logged = self.trainer.step - (self.unlogged is not None)
        if changes := on_first_rank(lambda: folder.begin(config, origin, logged)):
            say("settings that differ from before: " + "; ".join(changes))
        if origin is not None and folder.is_own(origin):
            on_first_rank(lambda: folder.tidy(past))
        if self.ahead:
            say(describe_ahead(config, len(self.ahead), changes))
        self._saved, self._saver = self._state, Saver(self.trainer, folder)

    def _resume(self, origin: Path) -> Numbers:
        manifest, changes = checkpoint.restore(origin, self._networks, self._depends_on)
        self.trainer.step, self.prompts_drawn = manifest.step, manifest.prompts_drawn
        self.ahead, self.unlogged = read_episodes(origin, manifest.files)
        if self.folder.is_own(origin):
            self.keeping = manifest.keeping
        if manifest.depends_on is not None and not isinstance(self._config, RunConfig):
            # `step` reads no prompts or rewards, but a later `train` will.
            self._depends_on.inputs = manifest.depends_on.inputs | self._depends_on.inputs
        numbers = Numbers(self._networks, manifest.skipped_in_a_row)
        numbers.check_weights(f"in {origin}")
        say(f"resumed from {origin}")
        if changes:
            say("inputs that have changed since then: " + "; ".join(changes))
        return numbers

    def add_logger(self, make: Callable[[], Logger]) -> None:
        on_first_rank(lambda: self._loggers.append(make()))

    def update(
        self, samples: Sequence[Sample], more: Mapping[str, float], rows: list[dict[str, Any]]
    ) -> None:
        """Make a step, and leave it in `unlogged` with these further metrics and its episodes."""
        now_doing(f"training step {self.trainer.step + 1}")
        if isinstance(self._config, RunConfig) and self._config.save_rollouts:
            save_rollouts(self.folder.path, self.trainer.step + 1, samples)
        metrics = self.trainer.update(samples)
        if cause := self._numbers.after_update(metrics):
            say(f"step {self.trainer.step}: {cause}")
        self.unlogged = Unlogged(metrics | dict(more), rows)
        if (count := self._numbers.skipped_in_a_row) >= self._config.optimizer.max_skipped:
            raise Halt(f"{count} steps in a row were skipped (optimizer.max_skipped): {cause}")

    def report(self, more: Mapping[str, float]) -> dict[str, float]:
        """Log the step in `unlogged` with these further metrics, and return all of them."""
        step, self.unlogged = self.unlogged or Unlogged({}, []), None
        metrics = step.metrics | dict(more)
        if isinstance(self._config, RunConfig):
            metrics["save_seconds"] = self._saver.take_seconds()
        self.keeping = self.keeping.after(self.trainer.step, metrics)

        def log() -> None:
            for logger in self._loggers:
                logger.log(metrics, step.rows)

        now_doing(f"logging step {self.trainer.step}")
        on_first_rank(log)
        return metrics

    def told_to_stop(self) -> int | None:
        """The signal that any rank has had. It raises if the save under way has failed."""
        news = from_all((signals.received(), self._saver.has_failed))
        if any(has_failed for _, has_failed in news):
            self._saver.finish()
        return next((number for number, _ in news if number), None)

    def save(self) -> None:
        """Copy the state, unless it is saved already, and begin to write it."""
        if self._saved != self._state:
            now_doing(f"saving step {self.trainer.step}")
            self._saver.begin(
                episode_files(self.ahead, self.unlogged),
                self.keeping,
                prompts_drawn=self.prompts_drawn,
                depends_on=self._depends_on,
                skipped_in_a_row=self._numbers.skipped_in_a_row,
            )
            self._saved = self._state

    def halted(self, halt: Halt) -> Halt:
        """Save the last finished step, and add that to the message."""
        if self.unlogged and not isinstance(halt, Stopped):
            self.report({})
        self.save()
        self.finish_saving()
        if self.trainer.step:
            say(f"saved step {self.trainer.step}")
            halt.args = (f"{halt}\nStep {self.trainer.step} is saved; go on with --resume",)
        return halt

    def finish_saving(self) -> None:
        self._saver.finish()

    def close(self) -> None:
        self._saver.close()
        for logger in self._loggers:
            logger.close()

    @property
    def _state(self) -> tuple[int, bool]:
        return self.trainer.step, self.unlogged is None
