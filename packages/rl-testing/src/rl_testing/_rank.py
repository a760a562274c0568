"""The life of one rank, from the fork to its report."""

import faulthandler
import importlib
import os
import pickle
import re
import signal
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection

import cloudpickle
import torch
import torch.distributed as dist

from rl_testing._job import Job, Outcome

STACK_SIGNAL = signal.SIGUSR2
_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset) by|Broken pipe|Socket (unexpectedly )?closed|remote process exited"
)


def run_rank(job: Job, rank: int, report: Connection) -> None:
    with job.stack_file(rank).open("w") as stack_file:
        faulthandler.enable(stack_file)
        faulthandler.register(STACK_SIGNAL, stack_file)
        try:
            _adopt_context(job, rank)
            _join_group(job, rank)
            fn, args, kwargs = pickle.loads(job.call_file.read_bytes())
            result = fn(*args, **kwargs)
            job.result_file(rank).write_bytes(cloudpickle.dumps(result))
            outcome = Outcome(rank, "returned")
        except BaseException as error:
            outcome = Outcome(
                rank,
                "raised",
                f"raised {type(error).__name__}",
                traceback.format_exc(),
                is_echo=bool(_BROKEN_CONNECTION.search(str(error))),
            )
        sys.stdout.flush()
        sys.stderr.flush()
        report.send(outcome)
        # Leaving now would break the connections of ranks that are still at work.
        report.poll(None)


def _adopt_context(job: Job, rank: int) -> None:
    sys.path[:] = job.context.path
    importlib.invalidate_caches()
    os.chdir(job.context.cwd)
    os.environ.clear()
    os.environ.update(job.context.environ)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(job.world_size), LOCAL_WORLD_SIZE=str(job.world_size))
    tempfile.tempdir = None
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    torch.set_num_threads(1)
    # Forks share their random state, which would hide a missing broadcast of the weights.
    torch.default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _join_group(job: Job, rank: int) -> None:
    if job.backend is None:
        return
    if job.backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        job.backend,
        store=dist.FileStore(str(job.directory / "store"), job.world_size),
        rank=rank,
        world_size=job.world_size,
        # Later than the supervisor's time-out, which can show every rank's stack.
        timeout=timedelta(seconds=job.timeout + 60),
    )
