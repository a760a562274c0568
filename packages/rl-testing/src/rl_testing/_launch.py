"""`run_ranks`: the caller's side of a launch."""

import contextlib
import os
import pickle
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, TypeVar

import cloudpickle
import psutil

from rl_testing._client import connect
from rl_testing._job import Context, Job, Outcome, Output

T = TypeVar("T")


class RankError(RuntimeError):
    """A rank raised, died or ran out of time."""


def run_ranks(
    fn: Callable[..., T],
    world_size: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = 120.0,
    backend: Literal["gloo", "nccl"] | None = "gloo",
    preload: Sequence[str] = (),
) -> list[T]:
    """Run `fn(*args, **kwargs)` on `world_size` new ranks and return the results in rank order."""
    call = cloudpickle.dumps((fn, tuple(args), dict(kwargs or {})))
    defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    context = Context(list(sys.path), os.getcwd(), defaults | dict(os.environ))
    with tempfile.TemporaryDirectory(prefix="rl-testing-", ignore_cleanup_errors=True) as directory:
        job = Job(Path(directory), world_size, backend, timeout, context)
        job.call_file.write_bytes(call)
        with connect(tuple(preload), context) as supervisor:
            pid = supervisor.recv()
            try:
                supervisor.send(job)
                outcomes = _follow(supervisor)
                if failures := [o for o in outcomes if o.kind != "returned"]:
                    failures.sort(key=lambda o: (o.is_echo, o.kind == "hung"))
                    parts = [f"rank {o.rank} {o.summary}\n{o.detail}" for o in failures]
                    if failures[0].kind == "hung":
                        parts.insert(0, f"timed out after {timeout:g} s")
                    raise RankError("\n".join(parts))
                return [pickle.loads(job.result_file(r).read_bytes()) for r in range(world_size)]
            finally:
                _hang_up(supervisor, pid)


def _follow(supervisor: Connection) -> list[Outcome]:
    while isinstance(message := supervisor.recv(), Output):
        for line in message.lines:
            if not line.startswith("[Gloo] Rank"):
                print(f"[rank {message.rank}] {line}", file=getattr(sys, message.stream))
    return message


def _hang_up(supervisor: Connection, pid: int) -> None:
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(supervisor.fileno())) as channel:
        channel.shutdown(socket.SHUT_RDWR)
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.001)
