"""What `step` and `train` share on every rank: starting, stepping, saving and stopping."""

import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rl_megatron._algorithm.losses import CustomLoss
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.files import changed_settings, dump_config, with_python_reward
from rl_megatron._dist import signals
from rl_megatron._dist.agree import from_all, on_first_rank, together
from rl_megatron._dist.ranks import join
from rl_megatron._dist.shared_folder import check_shared
from rl_megatron._dist.watch import now_doing, watched
from rl_megatron._errors import Halt, Stopped, add_line
from rl_megatron._logs.console import say
from rl_megatron._model.exact import ARITHMETIC_VERSION
from rl_megatron._run.finite_check import FiniteCheck
from rl_megatron._run.opening import describe_ahead, describe_promise, describe_resume, describe_run
from rl_megatron._run.reporter import Reporter
from rl_megatron._run.saving import Saver
from rl_megatron._run.step_digests import step_digests
from rl_megatron._run.trainer import Trainer, rows_after_update, trained_networks
from rl_megatron._run.undo import Undo
from rl_megatron._store import checkpoint
from rl_megatron._store.ahead import PendingLog, StepData, episode_files, read_episodes
from rl_megatron._store.dependencies import Functions, record
from rl_megatron._store.folder import RunFolder
from rl_megatron._store.images import save_thumbnails
from rl_megatron._store.manifest import settings_file
from rl_megatron._store.progress import PROGRESS, Progress, read_progress
from rl_megatron._store.retention import Retention
from rl_megatron._store.rollout_files import save_rollouts
from rl_megatron._store.starts import GivenRollouts, Start, add_start


@contextmanager
def start_run(
    config: TrainerConfig,
    out: Path,
    resume: bool | str | Path,
    overwrite: bool,
    loss: CustomLoss | None,
    rollouts: GivenRollouts | None = None,
    **functions: Callable[..., Any] | None,
) -> Iterator["Run"]:
    """Open a run. However the block ends, it ends only once the last finished step is saved.

    `functions` are the caller's other arguments that the run depends on, such as `reward`.
    """
    if config.exact and _outside_sampler(config, functions):
        # Its answers cannot be drawn again, so only the kept ones can repeat the run.
        config = config.model_copy(update={"save_rollouts": True})
    join(config.layout)
    with signals.listening(), watched() as all_failed_alike, closing(RunFolder(out)) as folder:
        check_shared(folder.path)
        on_first_rank(folder.lock)
        # Asked again under the lock, as another run may have written here since the first check.
        origin = on_first_rank(lambda: folder.starting_point(resume, overwrite))
        on_first_rank(lambda: folder.check_room(config, origin))
        with closing(Run(config, folder, origin, {"loss": loss, **functions}, rollouts)) as run:
            try:
                yield run
            except Halt as halt:
                run.save_after_halt(halt)
                raise
            except (Exception, SystemExit) as error:
                run.save_after_failure(error, all_failed_alike)
                raise
            run.finish_saving()


def _outside_sampler(config: TrainerConfig, functions: Functions) -> str | None:
    """What draws the run's answers, unless that is the built-in engine."""
    if not isinstance(config, RunConfig) or not needs_of(config.algorithm).samples:
        return None
    if config.sampling.uses_servers:
        return config.sampling.engine
    return next((name for name in ("make_sampler", "make_generator") if functions.get(name)), None)


def make_step(trainer: Trainer, data: StepData) -> PendingLog:
    """An update, and all that is logged of it but the chained digest. `replay` calls it too."""
    metrics = trainer.update(data.samples)
    tags: dict[str, str] = {}
    if trainer.config.exact:
        digests, tags = step_digests(data.samples, trained_networks(trainer))
        metrics |= digests
    return PendingLog(metrics | data.metrics, rows_after_update(trainer, data.rows), tags)


class Run:
    """A trainer with its folder, and the state that a checkpoint holds beside the weights.

    Attributes:
        prompts_drawn: By the finished steps, over all epochs.
        progress: Where they have left each source of prompts.
        ahead: The coming steps' data, as far as it is drawn.
        pending_log: The last step, between its update and its `report`.
    """

    def __init__(
        self,
        config: TrainerConfig,
        folder: RunFolder,
        origin: Path | None,
        functions: Functions,
        rollouts: GivenRollouts | None,
    ) -> None:
        self.trainer = Trainer(config, loss=functions["loss"])
        self.folder = folder
        self.prompts_drawn = 0
        self.progress = Progress()
        self.ahead: list[StepData] = []
        self.pending_log: PendingLog | None = None
        self.retention = Retention()
        self.reporter = Reporter(config, folder)
        self._config = with_python_reward(config, functions.get("reward"))
        self._networks = trained_networks(self.trainer)
        # Recorded once, so that a save needs none of the files that the run began with.
        self._depends_on = record(self._networks["policy"], functions)
        say(describe_run(config, self._networks["policy"].ranks.device))
        self._finite = FiniteCheck(self._networks, 0) if origin is None else self._resume(origin)
        is_own = origin is not None and folder.is_own(origin)
        if isinstance(config, RunConfig):
            saved = on_first_rank(lambda: list(folder.checkpoints())) if is_own else []
            rules = config.keep_last, config.keep_every, config.keep_best
            self.retention = self.retention.changed_to(saved, *rules)
        on_first_rank(lambda: folder.begin(self._config, origin, self.logged_steps))
        self._record_start(origin, rollouts, functions, goes_on=is_own)
        if is_own:
            on_first_rank(lambda: folder.tidy(self.retention))
        self._saver = Saver(self.trainer, folder)
        self._undo = Undo(self.trainer)
        # The `_position` of the last save. A resumed state is saved already, and a new one needs no
        # save.
        self._saved: tuple[int, bool] | None = self._position
        self._data_before_step = self.prompts_drawn, self.progress

    def _record_start(
        self,
        origin: Path | None,
        rollouts: GivenRollouts | None,
        functions: Functions,
        *,
        goes_on: bool,
    ) -> None:
        """In `starts.json`, from which `replay` knows what the coming steps were made with."""
        sampler = None if rollouts else _outside_sampler(self._config, functions)
        start = Start(
            first_step=self.trainer.step + 1,
            settings=tomllib.loads(dump_config(self._config)),
            arithmetic=ARITHMETIC_VERSION,
            depends_on=self._depends_on,
            origin=str(origin) if origin else None,
            ahead=len(self.ahead),
            previous_digest=self.reporter.step_digest,
            rollouts=rollouts,
            sampler=sampler,
        )
        on_first_rank(lambda: add_start(self.folder.path, start, goes_on=goes_on))
        if sampler and self._config.exact:
            say(describe_promise(sampler))

    def _resume(self, origin: Path) -> FiniteCheck:
        manifest, inputs = checkpoint.restore(origin, self._networks, self._depends_on)
        self.trainer.step = manifest.step
        self.trainer.algorithm_state = manifest.algorithm_state
        self.prompts_drawn = manifest.prompts_drawn
        self.reporter.step_digest = manifest.step_digest
        self.progress = together(lambda: read_progress(origin, manifest.files, self.prompts_drawn))
        self.ahead, self.pending_log = read_episodes(origin, manifest.files)
        if self.folder.is_own(origin):
            self.retention = manifest.keeping
        if manifest.depends_on is not None and not isinstance(self._config, RunConfig):
            # `step` reads no prompts or rewards, but a later `train` will.
            self._depends_on.inputs = manifest.depends_on.inputs | self._depends_on.inputs
            self._depends_on.code = manifest.depends_on.code | self._depends_on.code
        finite = FiniteCheck(self._networks, manifest.skipped_in_a_row)
        finite.check_weights(f"in {origin}")
        settings = on_first_rank(lambda: changed_settings(settings_file(origin), self._config))
        for line in describe_resume(origin, manifest, inputs, settings):
            say(line)
        if self.ahead:
            say(describe_ahead(self._config, len(self.ahead), settings or ()))
        return finite

    @property
    def logged_steps(self) -> int:
        return self.trainer.step - (self.pending_log is not None)

    def begin_step(self) -> int | None:
        """Call it before a step's data is drawn. Returns a signal to stop, if any rank has had one.

        It raises if the save under way has failed.
        """
        self._data_before_step = self.prompts_drawn, self.progress
        news = from_all((signals.received(), self._saver.has_failed))
        if any(has_failed for _, has_failed in news):
            self.finish_saving()
        return next((number for number, _ in news if number), None)

    def update(self, data: StepData, more: Mapping[str, float]) -> None:
        """Make a step, and leave it in `pending_log` with these further metrics."""
        now_doing(f"training step {self.trainer.step + 1}")
        has_unsaved_work = self._saved != self._position
        try:
            if has_unsaved_work and self._undo.needs_copy:
                self.finish_saving()  # or the host would need room for both copies
            with self._undo.on_failure(has_unsaved_work=has_unsaved_work):
                if isinstance(self._config, RunConfig) and self._config.save_rollouts:
                    save_rollouts(self.folder.path, self.trainer.step + 1, data.samples)
                save_thumbnails(self.folder.path, data.rows, data.samples)
                made = make_step(self.trainer, data)
                cause = self._finite.after_update(made.metrics)
        except BaseException:
            # A resume makes this step again, so its data must not count as used. With a lag, the
            # weights that drew it are gone, and it has to be kept.
            self.prompts_drawn, self.progress = self._data_before_step
            rows = [{k: v for k, v in row.items() if k != "step"} for row in data.rows]
            waiting = [replace(data, rows=rows), *self.ahead]
            self.ahead = [one for one in waiting if one.version < self.trainer.step]
            raise
        if cause:
            say(f"step {self.trainer.step}: {cause}")
        self.pending_log = replace(made, metrics=made.metrics | dict(more))
        if (count := self._finite.skipped_in_a_row) >= self._config.optimizer.max_skipped:
            raise Halt(f"{count} steps in a row were skipped (optimizer.max_skipped): {cause}")

    def report(self, more: Mapping[str, float]) -> dict[str, float]:
        """Log the step in `pending_log` with these further metrics, and return all of them."""
        if isinstance(self._config, RunConfig):
            more = {**more, "save_seconds": self._saver.take_seconds()}
        now_doing(f"logging step {self.trainer.step}")
        metrics = self.reporter.log_step(self.pending_log or PendingLog({}, []), more)
        # Only now, so that a step whose logging fails is saved with its rows.
        self.pending_log = None
        self.retention = self.retention.after(self.trainer.step, metrics)
        return metrics

    def save(self, *, is_last: bool = False) -> None:
        """Begin to save the state, unless it is saved already. The last save is also finished."""
        if self._saved != self._position:
            now_doing(f"saving step {self.trainer.step}")
            self.finish_saving()
            files = dict(episode_files(self.ahead, self.pending_log, self.progress))
            if dist.get_rank() == 0 and any(self.progress.positions.values()):
                files[PROGRESS] = self.progress.write
            self._saver.begin(
                files,
                self.retention,
                settings=self._config,
                copy=not is_last,
                prompts_drawn=self.prompts_drawn,
                depends_on=self._depends_on,
                algorithm_state=self.trainer.algorithm_state,
                step_digest=self.reporter.step_digest,
                skipped_in_a_row=self._finite.skipped_in_a_row,
            )
            self._saved = self._position
        if is_last:
            self.finish_saving()

    def finish_saving(self) -> None:
        try:
            self._saver.finish()
        except Exception:
            self._saved = None
            raise

    def save_after_halt(self, halt: Halt) -> None:
        # A stop may have cut an evaluation short, so its step is logged by the resume.
        if self.pending_log and not isinstance(halt, Stopped):
            self.report({})
        if self._undo.is_possible:
            self._save_for(halt)

    def save_after_failure(
        self, error: BaseException, all_failed_alike: Callable[[BaseException], bool]
    ) -> None:
        """Save if the weights are those of a finished step, and every rank is here to help."""
        with suppress(Exception):  # the first failure is the one to name
            self.finish_saving()
        has_work = self.trainer.step > 0 and self._saved != self._position
        if has_work and self._undo.is_possible and all_failed_alike(error):
            with suppress(Exception):
                self._save_for(error)

    def _save_for(self, error: BaseException) -> None:
        self._undo.restore()
        self.save(is_last=True)
        if self.trainer.step:
            say(f"saved step {self.trainer.step}")
            add_line(error, f"Step {self.trainer.step} is saved; go on with --resume")

    def close(self) -> None:
        self._saver.close()
        self.reporter.close()

    @property
    def _position(self) -> tuple[int, bool]:
        """The step, and whether it is logged: a checkpoint from before its row is another one."""
        return self.trainer.step, self.pending_log is None
