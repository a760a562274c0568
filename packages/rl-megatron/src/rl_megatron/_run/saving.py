"""Writing beside training: one save at a time, on a thread of each rank."""

import threading
from collections.abc import Callable

import torch.distributed as dist

from rl_megatron._dist.quiet import without_stdout
from rl_megatron._dist.world import group_timeout


class Writer:
    """All ranks make the same calls. `work` gets a process group that only these threads use."""

    def __init__(self) -> None:
        self._group = None
        if dist.get_world_size() > 1:
            with without_stdout():
                self._group = dist.new_group(backend="gloo", timeout=group_timeout())
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def start(self, work: Callable[[dist.ProcessGroup | None], None]) -> None:
        def write() -> None:
            try:
                work(self._group)
            except Exception as error:
                self._failure = error

        self._thread = threading.Thread(target=write, name="rl-megatron save", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Until the save under way is whole, or raise its failure."""
        if self._thread is not None:
            self._thread.join()
        failure, self._thread, self._failure = self._failure, None, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        if self._group is not None and self._thread is None:
            dist.destroy_process_group(self._group)
            self._group = None
