"""Run a command's work on the ranks of a layout."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessContext, ProcessException, start_processes
from tqdm import tqdm

from rl_megatron._config import Layout
from rl_megatron._dist.quiet import quiet_libraries
from rl_megatron._dist.torchrun import launched_size
from rl_megatron._dist.world import check_gpus, start_process_group
from rl_megatron._errors import InputError, RunError

T = TypeVar("T")


@dataclass(frozen=True)
class _Report:
    time: float
    result: Any = None
    error: Exception | None = None


def launch(layout: Layout, work: Callable[[], T], *, isolated: bool = False) -> T:
    """Run `work` on each rank of the layout, and return this rank's or rank 0's result.

    It joins the job's ranks if there are any. A single rank is this process, unless `isolated`
    asks for a new one.
    """
    if dist.is_initialized() or launched_size():
        return work()
    gpus, size = check_gpus(layout), layout.world_size
    if size == 1 and not isolated:
        from rl_megatron._dist.ranks import leave

        try:
            return work()
        finally:
            leave()  # so that the next call can have another layout
    # Importing Megatron may start CUDA, which does not survive a fork.
    multiprocessing.set_forkserver_preload(["torch" if gpus else "rl_megatron._commands.preload"])
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # we name the cause
    with tempfile.TemporaryDirectory(prefix="rl-megatron-") as folder:
        arguments = (work, Path(folder), size, max(1, torch.get_num_threads() // size))
        ranks = start_processes(_run_rank, arguments, size, join=False, start_method="forkserver")
        try:
            return _outcome(ranks, Path(folder))
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()


def _run_rank(rank: int, work: Callable[[], Any], folder: Path, size: int, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the ranks on Ctrl-C
    quiet_libraries()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leak
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    result, error = None, None
    try:
        start_process_group(str(folder / "store"), rank, size)
        result = work()
    except (InputError, RunError) as expected:
        error = expected
    except BaseException:
        error = RunError(f"rank {rank} failed:\n{traceback.format_exc()}")
    (partial := folder / f"{rank}.partial").write_bytes(
        pickle.dumps(_Report(time.monotonic(), result, error))
    )
    partial.rename(folder / f"{rank}.report")
    sys.stdout.flush()
    if error is None:
        with contextlib.suppress(RuntimeError):
            dist.barrier()  # another rank may still be reading from this one
    os._exit(0 if error is None else 1)  # without waiting for any thread of the user's


def _end_with_parent() -> None:
    """torch watches only the fork server, which lives as long as the ranks do."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _outcome(ranks: ProcessContext, folder: Path) -> Any:
    """Rank 0's result, or the first cause of a failure: the others follow from it."""
    first_to_fail = None
    try:
        while not ranks.join(grace_period=0.5):
            pass
    except ProcessException as failure:
        first_to_fail = failure.error_index
    reports = {int(path.stem): pickle.loads(path.read_bytes()) for path in folder.glob("*.report")}
    for rank, process in enumerate(ranks.processes):
        code = process.exitcode
        stopped_by_torch = code == -signal.SIGTERM and rank != first_to_fail
        if rank not in reports and not stopped_by_torch:
            how = f"of {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
            raise RunError(f"rank {rank} died {how}")
    for report in sorted(reports.values(), key=lambda report: report.time):
        if report.error is not None:
            raise report.error
    return reports[0].result
