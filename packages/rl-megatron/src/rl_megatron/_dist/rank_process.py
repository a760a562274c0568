"""One rank that the command starts, seen from the command and from inside."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
from tqdm import tqdm

from rl_megatron._dist.quiet import quiet_libraries
from rl_megatron._dist.world import start_process_group
from rl_megatron._errors import InputError, RunError


@dataclass(frozen=True)
class Report:
    time: float
    result: Any = None
    error: Exception | None = None


class RankProcess:
    """It outlives the fork server, which a signal to the whole job ends."""

    def __init__(self, *arguments: Any) -> None:
        context = multiprocessing.get_context("forkserver")
        self.pipe, sink = context.Pipe(duplex=False)
        self._child = context.Process(target=_run_rank, args=(sink, *arguments))
        self._child.start()
        sink.close()
        self._process = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(self._child.pid)

    def send(self, number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process is not None:
                self._process.send_signal(number)

    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._process is not None and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def report(self) -> Report | None:
        with contextlib.suppress(EOFError, OSError):
            return self.pipe.recv() if self.pipe.poll() else None
        return None

    def end(self) -> int:
        self.send(signal.SIGKILL)
        self._child.join()
        self.pipe.close()
        return self._child.exitcode or 0


def _run_rank(
    pipe: Connection, rank: int, work: Callable[[], Any], folder: Path, size: int, threads: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on
    quiet_libraries()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leak
    torch.set_num_threads(threads)
    ending = threading.Thread(target=_end_with_parent, args=(folder,), daemon=True)
    ending.start()
    result, error = None, None
    try:
        start_process_group(str(folder / "store"), rank, size)
        result = work()
    except (InputError, RunError) as expected:
        error = expected
    except BaseException:
        error = RunError(f"rank {rank} failed:\n{traceback.format_exc()}")
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    pipe.send(Report(time.monotonic(), result, error))
    ending.join()  # another rank may still be reading from this one; the parent ends them all


def _end_with_parent(folder: Path) -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
