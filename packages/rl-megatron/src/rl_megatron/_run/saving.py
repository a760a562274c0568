"""Writing beside training: one save at a time, on a thread of each rank."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rl_megatron._config import TrainerConfig
from rl_megatron._dist.agree import from_all, on_first_rank
from rl_megatron._dist.folders import Files, write_folder
from rl_megatron._dist.quiet import without_stdout
from rl_megatron._dist.world import group_timeout
from rl_megatron._files.ledger import Kind
from rl_megatron._learner.learner import model_files
from rl_megatron._run.trainer import Trainer, trained_networks
from rl_megatron._store import checkpoint
from rl_megatron._store.folder import RunFolder
from rl_megatron._store.retention import Retention


class Saver:
    """Saves a run's models and checkpoint. All ranks make the same calls."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self._trainer = trainer
        self._folder = folder
        # On a group of training's, the threads' collectives would interleave with the main ones.
        self._group: dist.ProcessGroup | None = None
        if dist.get_world_size() > 1:
            with without_stdout():
                self._group = dist.new_group(backend="gloo", timeout=group_timeout())
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._waited = 0.0

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def begin(
        self,
        episodes: Files,
        retention: Retention,
        settings: TrainerConfig | None = None,
        *,
        copy: bool = True,
        **facts: Any,
    ) -> None:
        """Wait for the last save, and leave the writing of this one to the thread.

        Without `copy` it reads the live state, so nothing may train until `finish`.
        """
        self.finish()
        started = time.perf_counter()
        trainer = self._trainer
        folder = self._folder
        group = self._group
        for network in () if copy else trained_networks(trainer).values():
            network.release_gradients()  # which makes room for the models' files
        models = model_files(trainer.policy, trainer.critic)
        write_checkpoint = checkpoint.prepare(
            folder.checkpoint(trainer.step),
            trained_networks(trainer),
            episodes,
            settings or trainer.config,
            copy=copy,
            step=trainer.step,
            keeping=retention,
            **facts,
        )

        def write() -> None:
            on_first_rank(folder.flush_logs, group)
            for name in list(models):
                kind: Kind = "adapter" if name == "adapter" else "model"
                write_folder(folder.path / name, kind, models.pop(name), group, may_refuse=False)
            # Last, so that a run which is cut short before it writes all again.
            write_checkpoint(group, may_refuse=False)
            on_first_rank(lambda: folder.tidy(retention), group)

        self._thread = threading.Thread(target=self._try, args=(write,), daemon=True)
        self._thread.start()
        self._waited += time.perf_counter() - started

    def finish(self) -> None:
        """Wait until the save under way is whole, or raise its failure."""
        if self._thread is not None:
            started = time.perf_counter()
            self._thread.join()
            self._waited += time.perf_counter() - started
        self._thread = None
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def take_seconds(self) -> float:
        """How long training has waited for saves, since the last call."""
        waited, self._waited = self._waited, 0.0
        return max(from_all(waited))

    def close(self) -> None:
        if self._group is not None and self._thread is None:
            dist.destroy_process_group(self._group)
            self._group = None

    def _try(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            self._failure = error
