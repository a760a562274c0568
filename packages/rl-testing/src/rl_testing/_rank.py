"""What runs in a rank's process, from the fork to its exit."""

import atexit
import contextlib
import faulthandler
import importlib
import inspect
import multiprocessing.util
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import traceback
import unittest
import weakref
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import pytest
import torch
import torch.distributed as dist

from rl_testing import _pickling
from rl_testing._assertions import explain_comparisons
from rl_testing._failures import is_harness_file
from rl_testing._groups import join_layout
from rl_testing._job import Job, RankOutcome
from rl_testing._modules import adopt_modules
from rl_testing._recording import record_collectives

STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Socket (unexpectedly )?closed"
    r"|remote process exited|Failed to recv, got 0 bytes"
)
# gloo raises a plain RuntimeError, whose text names the line of its source.
_GLOO_SOURCE = re.compile(r"gloo/[\w/]+\.(cc|h):\d+")
_LONGEST_GROUP_TIMEOUT = 30 * 24 * 3600


def run_rank(job: Job, rank: int, report: Connection) -> None:
    """Run the job's call, report how it ended, and exit when told to."""
    stack_fd = os.open(job.stack_file(rank), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack_fd)
    # Its handler is in C, so it dumps the stack even of a rank that is stuck in native code.
    faulthandler.register(STACK_SIGNAL, stack_fd)
    sending = threading.Lock()
    pid = os.getpid()

    def send(message: object) -> None:
        if os.getpid() == pid:  # Not from a fork that the call made.
            with sending:
                report.send(message)

    try:
        _reset_inherited_state()
        _adopt_context(job, rank)
        _init_process_group(job, rank)
        if job.check_collectives:
            record_collectives(send)
        outcome = _save_result(job, rank, _call(job))
    except BaseException as error:
        if os.getpid() != pid and isinstance(error, SystemExit):
            os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
        outcome = _describe(rank, error)
    if os.getpid() == pid:
        send(outcome)
        report.poll(None)  # Leaving now would break the connections of ranks still at work.
        atexit._run_exitfuncs()
    os._exit(0 if outcome.kind == "returned" else 1)


def _reset_inherited_state() -> None:
    """Drop what a fork inherits and a new process would not have."""
    # The server's exit handlers would delete files that later ranks still need.
    atexit._clear()
    weakref.finalize._registry.clear()  # type: ignore[attr-defined]
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    # Equal random states would hide a missing broadcast of the weights.
    torch.default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _adopt_context(job: Job, rank: int) -> None:
    sys.path[:] = job.context.path
    importlib.invalidate_caches()
    adopt_modules(job.modules)
    explain_comparisons()
    os.chdir(job.context.cwd)
    os.environ.clear()
    os.environ.update(job.context.environ)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(job.world_size), LOCAL_WORLD_SIZE=str(job.world_size))
    tempfile.tempdir = None
    torch.set_num_threads(1)


def _init_process_group(job: Job, rank: int) -> None:
    if job.backend is None:
        return
    if job.backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        job.backend,
        # A file needs no port, so concurrent launches cannot collide.
        store=dist.FileStore(str(job.directory / "store"), job.world_size),
        rank=rank,
        world_size=job.world_size,
        # Later than the supervisor's time-out, which can show every rank's stack.
        timeout=timedelta(seconds=min(job.timeout + 60, _LONGEST_GROUP_TIMEOUT)),
    )


def _call(job: Job) -> Any:
    with contextlib.ExitStack() as stack:
        # Before the call is loaded, since its module may import Megatron.
        place = [stack.enter_context(join_layout(job.layout, job.megatron))] if job.layout else []
        fn: Callable[..., Any]
        with job.call_file.open("rb") as file:
            fn, args, kwargs = pickle.load(file)
        result = fn(*place, *args, **kwargs)
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        raise TypeError(f"the function made a {type(result).__name__}, so its body never ran")
    return result


def _save_result(job: Job, rank: int, result: object) -> RankOutcome:
    with job.result_file(rank).open("wb") as file:
        try:
            _pickling.dump(result, file)
        except OSError:
            raise
        except Exception as error:
            summary = f"returned a {type(result).__name__} that cannot be pickled: {error}"
            return RankOutcome(rank, "raised", summary)
    return RankOutcome(rank, "returned")


def _describe(rank: int, error: BaseException) -> RankOutcome:
    if isinstance(error, pytest.skip.Exception | unittest.SkipTest):
        return RankOutcome(rank, "skipped", str(error))
    if isinstance(error, pytest.xfail.Exception):
        return RankOutcome(rank, "xfailed", str(error))
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [f for f in trace.stack if not is_harness_file(f.filename)] or trace.stack
    message = str(trace)
    first_line = message.partition("\n")[0][:200]
    summary = f"raised {type(error).__name__}" + (f": {first_line}" if first_line else "")
    detail = "".join(trace.format())
    from_the_group = isinstance(error, dist.DistError) or _GLOO_SOURCE.search(message)
    if from_the_group and _BROKEN_CONNECTION.search(message):
        return RankOutcome(rank, "disconnected", summary, detail)
    return RankOutcome(rank, "raised", summary, detail)
