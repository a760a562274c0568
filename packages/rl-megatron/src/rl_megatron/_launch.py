"""Start a job's ranks, or join those that `torchrun` started."""

import multiprocessing
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from rl_megatron._config import Layout
from rl_megatron._errors import InputError, RunError
from rl_megatron._quiet import quiet_libraries, without_stdout
from rl_megatron._torchrun import launched_size

T = TypeVar("T")

_TIMEOUT_VARIABLE = "RL_MEGATRON_TIMEOUT_MINUTES"


def group_timeout() -> timedelta:
    """How long a rank waits for the others. NCCL's ten minutes are less than sampling can take."""
    minutes = os.environ.get(_TIMEOUT_VARIABLE, "120")
    if not minutes.isdecimal() or not 0 < int(minutes) < 10**6:
        raise InputError(f"{_TIMEOUT_VARIABLE} must be a whole number of minutes, not {minutes!r}")
    return timedelta(minutes=int(minutes))


def check_world_size(layout: Layout, world_size: int) -> None:
    if layout.world_size != world_size:
        raise InputError(
            f"{_describe(layout)} needs {layout.world_size} ranks, but the job has {world_size}"
        )


def check_gpus(layout: Layout) -> int:
    """The number of GPUs, which is none or enough."""
    gpus = torch.cuda.device_count()
    if 0 < gpus < layout.world_size:
        raise InputError(
            f"{_describe(layout)} needs {layout.world_size} GPUs and this host has {gpus}. Choose "
            f"sizes whose product is at most {gpus}, or span hosts with torchrun"
        )
    return gpus


@without_stdout()
def start_process_group(rendezvous: str | None = None, rank: int = 0, world_size: int = 1) -> None:
    """NCCL where there is a GPU, else gloo; from a rendezvous file, `torchrun`, or alone."""
    backend, local_rank = "gloo", rank if rendezvous else int(os.environ.get("LOCAL_RANK", 0))
    if torch.cuda.is_available():
        backend = "nccl"
        torch.cuda.set_device(local_rank)
    if rendezvous is None and launched_size():
        dist.init_process_group(backend, timeout=group_timeout())
        return
    store = dist.FileStore(rendezvous, world_size) if rendezvous else dist.HashStore()
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=group_timeout()
    )


def launch(layout: Layout, work: Callable[[], T], *, isolated: bool = False) -> T:
    """Run `work` on each rank of the layout, and return this rank's or rank 0's result.

    A single rank is this process, unless `isolated` asks for a new one.
    """
    if dist.is_initialized() or launched_size():
        return work()
    gpus = check_gpus(layout)
    if layout.world_size == 1 and not isolated:
        from rl_megatron._ranks import leave

        try:
            return work()
        finally:
            leave()  # so that the next call can have another layout
    context = multiprocessing.get_context("forkserver")
    # Importing Megatron may start CUDA, which does not survive a fork.
    context.set_forkserver_preload(["torch"] if gpus else ["rl_megatron._preload"])
    threads = max(1, torch.get_num_threads() // layout.world_size)
    processes, pipes = [], []
    with tempfile.TemporaryDirectory(prefix="rl-megatron-") as folder:
        try:
            for rank in range(layout.world_size):
                reader, writer = context.Pipe(duplex=False)
                place = (os.path.join(folder, "store"), rank, layout.world_size)
                process = context.Process(target=_run_rank, args=(work, place, threads, writer))
                process.start()
                writer.close()
                processes.append(process)
                pipes.append(reader)
            return _first_result(processes, pipes)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _describe(layout: Layout) -> str:
    return f"--dp {layout.dp} --tp {layout.tp} --cp {layout.cp} --pp {layout.pp}"


def _run_rank(
    work: Callable[[], Any], place: tuple[str, int, int], threads: int, report: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the ranks on Ctrl-C
    quiet_libraries()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leak
    torch.set_num_threads(threads)
    watcher = threading.Thread(target=_end_with_parent, daemon=True)
    watcher.start()
    try:
        start_process_group(*place)
        report.send((work(), None))
    except (InputError, RunError) as error:
        report.send((None, error))
    except BaseException:
        report.send((None, RunError(f"rank {place[1]} failed:\n{traceback.format_exc()}")))
    # Leaving now would break the others' connections, and their errors would hide this one.
    watcher.join()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _first_result(processes: list[Any], pipes: list[Connection]) -> Any:
    results: dict[int, Any] = {}
    while len(results) < len(pipes):
        waiting = [pipe for rank, pipe in enumerate(pipes) if rank not in results]
        rank = pipes.index(wait(waiting)[0])  # type: ignore[arg-type]
        try:
            results[rank], error = pipes[rank].recv()
        except EOFError:
            error = RunError(f"rank {rank} ended without a result")
        if error is None:
            continue
        # A dead rank is the cause of whatever its neighbours report.
        wait([process.sentinel for process in processes], timeout=0.5)
        for dead, process in enumerate(processes):
            if (code := process.exitcode) is not None:
                how = f"of {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
                raise RunError(f"rank {dead} died {how}")
        raise error
    return results[0]
