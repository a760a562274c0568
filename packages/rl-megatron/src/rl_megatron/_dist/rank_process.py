"""The ranks of one host, seen from the process that starts them, and from inside.

The processes are `multiprocessing`'s. torch's launchers, `elastic_launch` and `start_processes`,
cannot supervise them: the first kills its ranks 30 s after a signal, while they may be saving, and
both name the first rank that they see end, which is often only a victim of another's failure.
"""

import contextlib
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import types
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil
import torch
from tqdm import tqdm

from rl_megatron._dist.agree import as_run_error, is_shared
from rl_megatron._dist.launcher import POLL_SECONDS, RankGroup, RankLost, Report
from rl_megatron._dist.memory import ESTIMATE
from rl_megatron._dist.messages import pack
from rl_megatron._dist.quiet import quiet_libraries
from rl_megatron._dist.terminal import terminal_optional
from rl_megatron._errors import InputError, RunError

# What a rank raises when its device, or the way to another rank, has failed. Most of these are
# plain RuntimeErrors, so only their text tells.
_FAULT = re.compile(r"gloo|nccl|CUDA error|timed out|Connection (reset|closed)", re.IGNORECASE)


_folder: list[Path] = []


def scratch_folder() -> Path:
    """On a rank that a launcher has started: a folder of its host's, which goes when it ends."""
    return _folder[0]


class HostRanks(RankGroup):
    """Some of a job's ranks, or all, as processes that end when this one does.

    With `shares_script` each first imports the running script, as `multiprocessing` usually does.

    Attributes:
        folder: For their temporary files.
    """

    def __init__(
        self,
        ranks: Sequence[int],
        threads: int,
        environment: Mapping[str, str],
        *,
        on_gpus: bool,
        shares_script: bool,
    ) -> None:
        script = sys.modules["__main__"]
        shares_script = shares_script and hasattr(script, "__file__")  # a notebook has none
        super().__init__(len(ranks), shares_script=shares_script)
        # Importing Megatron may start CUDA, which does not survive a fork.
        preload = "torch" if on_gpus else "rl_megatron._commands.preload"
        multiprocessing.set_forkserver_preload([preload])
        self._ranks: dict[int, _RankProcess] = {}
        self._busy: set[int] = set()
        with contextlib.ExitStack() as cleanup:
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rl-megatron-"))
            self.folder = Path(scratch)
            with contextlib.nullcontext() if shares_script else _without_script():
                for rank in ranks:
                    self._ranks[rank] = _RankProcess(rank, self.folder, threads, dict(environment))
                    cleanup.callback(self._ranks[rank].end)
            self._cleanup = cleanup.pop_all()

    def send(self, messages: Sequence[bytes]) -> None:
        self._busy = set(self._ranks)
        messages = list(messages) * (self.size // len(messages))
        for process, message in zip(self._ranks.values(), messages, strict=True):
            with contextlib.suppress(OSError):  # it has died, which `receive` tells
                process.pipe.send_bytes(message)

    def receive(self) -> dict[int, Report]:
        """It returns early only if all have ended, or one has failed."""
        reports: dict[int, Report] = {}
        deadline = time.monotonic() + POLL_SECONDS
        while self._busy and not any(report.error for report in reports.values()):
            busy = {rank: self._ranks[rank] for rank in sorted(self._busy)}
            ready = wait([x.pipe for x in busy.values()], max(0, deadline - time.monotonic()))
            for rank, process in busy.items():
                # A dead rank's pipe stays open if a reward's child has inherited it.
                if process.pipe in ready or not (ready or process.is_alive()):
                    reports[rank] = process.report()
                    self._busy.remove(rank)
            if not ready:
                break
        return reports

    def signal(self, number: int) -> None:
        for process in self._ranks.values():
            process.signal(number)

    def close(self) -> None:
        self._cleanup.close()


@contextlib.contextmanager
def _without_script() -> Iterator[None]:
    """`multiprocessing` has no switch for this. A plain script would start ranks in each rank."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


class _RankProcess:
    """The handle on one rank.

    A signal to the whole job ends the fork server, after which `multiprocessing` takes the rank for
    dead although it is still saving. So psutil watches and signals it.
    """

    def __init__(self, rank: int, folder: Path, threads: int, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("forkserver")
        self._rank = rank
        self.pipe, theirs = context.Pipe()
        arguments = theirs, rank, folder, threads, environment
        self._child = context.Process(target=_serve, args=arguments)
        self._child.start()
        theirs.close()
        self._process = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(self._child.pid)

    def signal(self, number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process is not None:
                self._process.send_signal(number)

    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._process is not None and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def report(self) -> Report:
        """What it has sent, or else how it died."""
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()
        code = self.end()
        how = f"of {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
        if code == -signal.SIGKILL:
            how += f". If memory ran out, lower --max-tokens or try --recompute; {ESTIMATE}"
        error = RankLost(f"rank {self._rank} died {how}")
        error.was_killed = code == -signal.SIGKILL
        return Report(time.time(), error=error, has_died=True)

    def end(self) -> int:
        self.signal(signal.SIGKILL)
        self._child.join()
        self.pipe.close()
        return self._child.exitcode or 0


@terminal_optional()
def _serve(
    pipe: Connection, rank: int, folder: Path, threads: int, environment: dict[str, str]
) -> None:
    """A rank's life. Even after a failure it stays, as another may still be reading from it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on
    os.environ.update(environment)
    _folder.append(folder)
    quiet_libraries()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leak
    torch.set_num_threads(threads)
    ending = threading.Thread(target=_end_with_parent, args=(folder,), daemon=True)
    ending.start()
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.send(_make_call(pipe, rank))
    ending.join()


def _make_call(pipe: Connection, rank: int) -> Report:
    message = pipe.recv_bytes()
    try:
        work = pickle.loads(message)
        del message  # it may hold a whole batch, which would then be in memory twice
        result = work()
        return Report(time.time(), None if rank else pack(result))
    except BaseException as error:
        told = error if isinstance(error, InputError | RunError) else as_run_error(error, rank)
        if _is_fault(error):
            told = RankLost(str(told))
        return Report(time.time(), error=told, is_shared=is_shared(error))
    finally:
        sys.stdout.flush()


def _is_fault(error: BaseException) -> bool:
    """Too little memory is none: the same step would run out again."""
    if not isinstance(error, RuntimeError) or is_shared(error) or ESTIMATE in str(error):
        return False
    return isinstance(error, torch.distributed.DistError) or bool(_FAULT.search(str(error)))


def _end_with_parent(folder: Path) -> None:
    """A command that is killed cannot end its ranks, which would keep their GPUs."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
