"""What `step` and `train` share on every rank: starting, reporting, saving and stopping."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import rl_ppo_fused
from rl_megatron._algorithm.losses import CustomLoss
from rl_megatron._config import Algorithm, RunConfig, TrainerConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist import signals
from rl_megatron._dist.agree import from_all, on_first_rank, together
from rl_megatron._dist.ranks import join
from rl_megatron._dist.shared_folder import check_shared
from rl_megatron._dist.watch import now_doing, watched
from rl_megatron._errors import Halt, Stopped
from rl_megatron._run import checkpoint
from rl_megatron._run.ahead import (
    AHEAD,
    UNLOGGED,
    Drawn,
    Unlogged,
    episode_files,
    read_ahead,
    read_unlogged,
)
from rl_megatron._run.console import Console
from rl_megatron._run.dependencies import record
from rl_megatron._run.folder import RunFolder
from rl_megatron._run.keeping import Keeping
from rl_megatron._run.loggers import JsonLines, Logger, write
from rl_megatron._run.numbers import Numbers
from rl_megatron._run.rollout_files import save_rollouts
from rl_megatron._run.saving import Writer
from rl_megatron._run.trainer import Trainer, trained_networks


def say(text: str) -> None:
    if dist.get_rank() == 0:
        write(text)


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
        self._waited = 0.0
        _introduce(config, self._networks["policy"].ranks.device)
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
            told = f"the checkpoint holds {len(self.ahead)} step(s) of episodes, drawn ahead"
            if any(change.startswith(("sampling.", "temperature")) for change in changes):
                told += " with the earlier settings"
            trains = isinstance(config, RunConfig)
            say(
                told
                + ("; the run trains on those first" if trains else "; they are kept for train")
            )
        self._saved, self._writer = self._state, Writer()

    def _resume(self, origin: Path) -> Numbers:
        manifest, changes = checkpoint.restore(origin, self._networks, self._depends_on)
        self.trainer.step, self.prompts_drawn = manifest.step, manifest.prompts_drawn
        if AHEAD in manifest.files:
            self.ahead = read_ahead(origin)
        if UNLOGGED in manifest.files:
            self.unlogged = together(lambda: read_unlogged(origin))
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
            metrics["save_seconds"], self._waited = max(from_all(self._waited)), 0.0
        self.keeping = self.keeping.after(self.trainer.step, metrics)

        def log() -> None:
            for logger in self._loggers:
                logger.log(metrics, step.rows)

        now_doing(f"logging step {self.trainer.step}")
        on_first_rank(log)
        return metrics

    def told_to_stop(self) -> int | None:
        """The signal that any rank has had. It raises if the save under way has failed."""
        numbers, failures = zip(
            *from_all((signals.received(), self._writer.has_failed)), strict=True
        )
        if any(failures):
            self._writer.wait()
        return next(filter(None, numbers), None)

    def save(self) -> None:
        """Copy the state, unless it is saved already, and begin to write it."""
        if self._saved == self._state:
            return
        started, step, keeping = time.perf_counter(), self.trainer.step, self.keeping
        now_doing(f"saving step {step}")
        self._writer.wait()
        self.trainer.save_model(self.folder.model)
        write_checkpoint = checkpoint.copy(
            self.folder.checkpoint(step),
            self._networks,
            episode_files(self.ahead, self.unlogged),
            step=step,
            prompts_drawn=self.prompts_drawn,
            depends_on=self._depends_on,
            skipped_in_a_row=self._numbers.skipped_in_a_row,
            keeping=keeping,
        )

        def write_all(group: dist.ProcessGroup | None) -> None:
            on_first_rank(self.folder.flush_logs, group)
            # The checkpoint comes last: a run cut short before it makes all the files again.
            write_checkpoint(group)
            on_first_rank(lambda: self.folder.tidy(keeping), group)

        self._writer.start(write_all)
        self._saved, self._waited = self._state, self._waited + time.perf_counter() - started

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
        self._writer.wait()

    def close(self) -> None:
        self._writer.close()
        for logger in self._loggers:
            logger.close()

    @property
    def _state(self) -> tuple[int, bool]:
        return self.trainer.step, self.unlogged is None


def _introduce(config: TrainerConfig, device: torch.device) -> None:
    preset, layout = Algorithm(name=config.algorithm.name), config.layout
    changed = [f"{k} = {v}" for k, v in config.algorithm if v != getattr(preset, k)]
    say(
        preset.name
        + (f" ({', '.join(changed)})" if changed else "")
        + f" on {config.model}: {device.type}, {config.dtype}, "
        f"dp {layout.dp} tp {layout.tp} cp {layout.cp} pp {layout.pp}"
        + (f" ep {layout.ep}" if layout.ep > 1 else "")
        + (", exact" if config.exact else "")
    )
    say(f"log-probability kernel: {rl_ppo_fused.kernel_name(device)}")
