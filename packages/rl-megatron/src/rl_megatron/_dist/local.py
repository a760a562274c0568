"""The launcher of ranks on this host: one for each GPU, or processes that share the cores."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rl_megatron._config import Layout
from rl_megatron._dist import loopback
from rl_megatron._dist.launcher import Calls, NoRoom, RankGroup, RankLost, Starter
from rl_megatron._dist.rank_process import HostRanks
from rl_megatron._dist.world import check_gpus, start_process_group

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_TRY_DEVICE = "import torch; torch.ones(1, device='cuda').item()"
_TRY_SECONDS = 120


class LocalLauncher(Starter):
    """A single rank is this process, unless `isolated` asks for a new one.

    With `shares_script`, new ranks import the running script, which must then guard its work.
    With `shares_gpus`, there may be more ranks than GPUs.
    """

    def __init__(
        self, *, isolated: bool = False, shares_script: bool = True, shares_gpus: bool = False
    ) -> None:
        self._shares_gpus = shares_gpus
        self._isolated = isolated
        self._shares_script = shares_script
        self._room: int | None = None  # for ranks, once a device has been lost
        self._environment: dict[str, str] = {}

    def run(self, layout: Layout, calls: Calls) -> Any:
        if layout.world_size > 1 or self._isolated:
            return super().run(layout, calls)
        from rl_megatron._dist.ranks import leave

        try:
            return calls[0]()
        finally:
            leave()  # so that the next call can have another layout

    @contextmanager
    def start(self, layout: Layout) -> Iterator[RankGroup]:
        size = layout.world_size
        if self._room is not None and size > self._room:
            raise NoRoom(f"{self._room} of this host's devices are left", self._room)
        if not self._shares_gpus:
            check_gpus(layout)
        options = {"on_gpus": torch.cuda.device_count() > 0, "shares_script": self._shares_script}
        threads = max(1, torch.get_num_threads() // size)
        environment = self._environment | loopback.gloo_environment()
        with closing(HostRanks(range(size), threads, environment, **options)) as ranks:
            ranks.call([functools.partial(_meet, ranks.folder, x, size) for x in range(size)])
            yield ranks

    def after_loss(self, layout: Layout, lost: RankLost) -> None:
        if count := torch.cuda.device_count():
            working = _working_gpus(count)
            self._room = len(working)
            self._environment = {_VISIBLE: ",".join(working)}
        elif lost.was_killed:
            # That is how the kernel frees memory, and each replica takes as much as another.
            self._room = max(layout.world_size - 1, layout.world_size // layout.dp)


def _meet(folder: Path, rank: int, size: int) -> None:
    """Through a file, as another job might hold any port."""
    gpus = torch.cuda.device_count() or size
    store = dist.FileStore(str(folder / "store"), size)
    start_process_group(store, rank, size, device=rank % gpus, shares_gpu=gpus < size)


def _working_gpus(count: int) -> list[str]:
    """A broken GPU may still be listed, so each is tried, in a process that it may hang."""

    def works(name: str) -> bool:
        command = [sys.executable, "-c", _TRY_DEVICE]
        options: dict[str, Any] = {"capture_output": True, "timeout": _TRY_SECONDS}
        try:
            return not subprocess.run(
                command, env=os.environ | {_VISIBLE: name}, **options
            ).returncode
        except subprocess.TimeoutExpired:
            return False

    listed = os.environ.get(_VISIBLE)
    names = listed.split(",")[:count] if listed else [str(index) for index in range(count)]
    with ThreadPoolExecutor(count) as pool:
        return [
            name for name, is_well in zip(names, pool.map(works, names), strict=True) if is_well
        ]
