"""One rank that the command starts, seen from the command and from inside."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
from tqdm import tqdm

from rl_megatron._dist.agree import as_run_error, is_shared
from rl_megatron._dist.quiet import quiet_libraries
from rl_megatron._dist.terminal import terminal_optional
from rl_megatron._dist.world import start_process_group
from rl_megatron._errors import InputError, RunError


@dataclass(frozen=True)
class Report:
    """How a rank's work ended, and when."""

    time: float
    result: Any = None
    error: Exception | None = None
    is_shared: bool = False  # whether all ranks know of the error, and so will end by themselves


class RankProcess:
    """The command's handle on a rank.

    A signal to the whole job ends the fork server, after which `multiprocessing` takes the rank for
    dead although it is still saving. So psutil watches and signals it.
    """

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


@terminal_optional()
def _run_rank(
    pipe: Connection, rank: int, work: Callable[[], Any], folder: Path, size: int, threads: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on
    quiet_libraries()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leak
    torch.set_num_threads(threads)
    ending = threading.Thread(target=_end_with_parent, args=(folder,), daemon=True)
    ending.start()
    try:
        start_process_group(str(folder / "store"), rank, size)
        result = work()
        report = Report(time.monotonic(), result)
    except BaseException as error:
        told = error if isinstance(error, InputError | RunError) else as_run_error(error, rank)
        report = Report(time.monotonic(), error=told, is_shared=is_shared(error))
    sys.stdout.flush()
    pipe.send(report)
    ending.join()  # another rank may still be reading from this one; the parent ends them all


def _end_with_parent(folder: Path) -> None:
    """A command that is killed cannot end its ranks, which would keep their GPUs."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
