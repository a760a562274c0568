"""Writing beside training: one save at a time, on a thread of each rank."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rl_megatron._dist.agree import from_all, on_first_rank
from rl_megatron._dist.folders import Files, write_folder
from rl_megatron._dist.quiet import without_stdout
from rl_megatron._dist.world import group_timeout
from rl_megatron._learner.learner import model_files
from rl_megatron._run.trainer import Trainer, trained_networks
from rl_megatron._store import checkpoint
from rl_megatron._store.folder import RunFolder
from rl_megatron._store.keeping import Keeping


class Saver:
    """All ranks make the same calls. The threads have a process group of their own."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self._trainer, self._folder, self._group = trainer, folder, None
        if dist.get_world_size() > 1:
            with without_stdout():
                self._group = dist.new_group(backend="gloo", timeout=group_timeout())
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._waited = 0.0

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def begin(self, episodes: Files, keeping: Keeping, **facts: Any) -> None:
        """Wait for the last save, copy the trainer's state, and leave the writing to the thread."""
        started, folder, step = time.perf_counter(), self._folder, self._trainer.step
        self.finish()
        models, networks = model_files(self._trainer.policy), trained_networks(self._trainer)
        write_checkpoint = checkpoint.copy(
            folder.checkpoint(step), networks, episodes, step=step, keeping=keeping, **facts
        )

        def write() -> None:
            on_first_rank(folder.flush_logs, self._group)
            for name in list(models):
                write_folder(folder.path / name, "model", models.pop(name), self._group)
            write_checkpoint(self._group)  # last, so a run cut short before it writes all again
            on_first_rank(lambda: folder.tidy(keeping), self._group)

        self._thread = threading.Thread(target=self._try, args=(write,), daemon=True)
        self._thread.start()
        self._waited += time.perf_counter() - started

    def finish(self) -> None:
        """Wait until the save under way is whole, or raise its failure."""
        if self._thread is not None:
            self._thread.join()
        failure, self._thread, self._failure = self._failure, None, None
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
