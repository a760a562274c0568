"""Starts ranks and collects their results: caller -> fork server -> supervisor -> ranks."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from rl_testing import _pickling
from rl_testing._failures import RankError, error_for
from rl_testing._fork_client import new_supervisor
from rl_testing._job import Backend, Job, LaunchResult, MegatronMode, Output, ProcessContext
from rl_testing._layout import Layout, as_layout, check_count
from rl_testing._modules import callers_modules
from rl_testing._stand_in import megatron_is_installed

T = TypeVar("T")

DEFAULT_TIMEOUT = 120.0
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_MAX_RANKS = 64
_DEFAULT_ENVIRON = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}


def run_ranks(
    fn: Callable[..., T],
    world_size: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    backend: Backend | None = "gloo",
    preload: Sequence[str] = (),
    check_collectives: bool = False,
) -> list[T]:
    """Run `fn(*args, **kwargs)` on `world_size` new ranks and return the results in rank order.

    Args:
        timeout: Seconds that the ranks may take. The fork server's start does not count.
        backend: That of the default process group. NCCL gets one GPU a rank; None starts no group.
        preload: Slow modules that the fork server imports once, and not each rank every time.
        check_collectives: Fail with both call sites when the ranks' collectives do not match.

    Raises:
        RankError: A rank raised or died, the time ran out, or collectives did not match.
    """
    __tracebackhide__ = True
    check_count("world_size", world_size)
    return _launch(fn, world_size, args, kwargs, timeout, backend, preload, check_collectives)


def run_layout(
    fn: Callable[..., T],
    layout: Layout | int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    backend: Backend = "gloo",
    preload: Sequence[str] = (),
    check_collectives: bool = False,
    megatron: MegatronMode | None = None,
) -> list[T]:
    """Like `run_ranks`, but create the layout's groups and call `fn(rank, *args, **kwargs)`.

    Args:
        layout: The sizes. A number means that many data-parallel ranks.
        megatron: What `megatron.core.mpu` is in the ranks: "real" for Megatron's own groups,
            "stand-in", or "auto" for the first where Megatron is installed and else the second.
    """
    __tracebackhide__ = True
    layout = as_layout(layout)
    if backend is None:
        raise ValueError("a layout needs a process group, so backend cannot be None")
    if megatron not in (None, "auto", "real", "stand-in"):
        raise ValueError(f"megatron must be 'auto', 'real', 'stand-in' or None, not {megatron!r}")
    if megatron == "auto":
        megatron = "real" if megatron_is_installed() else "stand-in"
    if megatron == "real":
        if not megatron_is_installed():
            raise ModuleNotFoundError("megatron='real' needs megatron-core", name="megatron.core")
        preload = ("megatron.core", *_module_names(preload))
    options = (timeout, backend, preload, check_collectives)
    return _launch(fn, layout.world_size, args, kwargs, *options, layout, megatron)


def _launch(
    fn: Callable[..., T],
    world_size: int,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    timeout: float,
    backend: Backend | None,
    preload: Sequence[str],
    check_collectives: bool,
    layout: Layout | None = None,
    megatron: MegatronMode | None = None,
) -> list[T]:
    __tracebackhide__ = True
    _check_call(fn, args, kwargs)
    _check_options(world_size, timeout, backend, check_collectives)
    context = ProcessContext(
        list(map(str, sys.path)), os.getcwd(), _DEFAULT_ENVIRON | dict(os.environ)
    )
    with (
        new_supervisor(_module_names(preload), context) as supervisor,
        tempfile.TemporaryDirectory(prefix="rl-testing-", ignore_cleanup_errors=True) as directory,
    ):
        job = Job(
            directory=Path(directory).absolute(),
            world_size=world_size,
            backend=backend,
            timeout=timeout,
            check_collectives=check_collectives,
            layout=layout,
            megatron=megatron,
            context=context,
            modules={},
        )
        job.modules.update(callers_modules(_write_call(job, fn, args, kwargs or {})))
        supervisor.send(job)
        if error := error_for(_relay_output(supervisor), timeout):
            raise error
        return [_read_result(job, rank) for rank in range(world_size)]


def _check_call(fn: object, args: object, kwargs: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if not isinstance(args, Sequence) or isinstance(args, str | bytes):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a mapping, not {type(kwargs).__name__}")


def _check_options(
    world_size: int, timeout: float, backend: Backend | None, check_collectives: bool
) -> None:
    if world_size > _MAX_RANKS:
        raise ValueError(f"a launch has at most {_MAX_RANKS} ranks, not {world_size}")
    if not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not timeout > 0:
        raise ValueError(f"timeout must be positive, not {timeout}")
    if backend not in ("gloo", "nccl", None):
        raise ValueError(f"backend must be 'gloo', 'nccl' or None, not {backend!r}")
    if check_collectives and backend is None:
        raise ValueError("check_collectives needs a process group, so backend cannot be None")
    if backend == "nccl" and (shortage := gpu_shortage(world_size)):
        raise RuntimeError(f"backend='nccl' on {world_size} rank(s) {shortage}")


def gpu_shortage(count: int) -> str | None:
    import torch

    found = torch.cuda.device_count()
    return f"needs {count} CUDA GPU(s), found {found}" if found < count else None


def _module_names(preload: Sequence[str]) -> tuple[str, ...]:
    if isinstance(preload, str) or not all(isinstance(name, str) for name in preload):
        raise TypeError(f"preload must be a sequence of module names, not {preload!r}")
    return tuple(preload)


def _write_call(job: Job, fn: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[str]:
    with job.call_file.open("wb") as file:
        try:
            return _pickling.dump((fn, tuple(args), dict(kwargs)), file)
        except OSError:
            raise
        except Exception as error:
            parts = {f"argument {name!r}": value for name, value in kwargs.items()}
            parts |= {f"argument {index}": value for index, value in enumerate(args)}
            part = _pickling.first_unpicklable(parts) or "the function, or a value that it uses,"
            raise TypeError(f"{part} cannot be pickled for the ranks: {error}") from error


def _relay_output(supervisor: Connection) -> LaunchResult:
    """Print the ranks' output as it comes, until the supervisor says how they ended."""
    while True:
        try:
            message = supervisor.recv()
        except (EOFError, ConnectionError):
            raise RankError("the process that supervises the ranks ended early") from None
        if not isinstance(message, Output):
            return message
        # gloo announces every new group on every rank.
        lines = [line for line in message.lines if not line.startswith("[Gloo] Rank")]
        text = "".join(f"[rank {message.rank}] {line}\n" for line in lines)
        print(text, end="", file=getattr(sys, message.stream), flush=True)


def _read_result(job: Job, rank: int) -> Any:
    with job.result_file(rank).open("rb") as file:
        try:
            return pickle.load(file)
        except Exception as error:
            message = f"rank {rank} returned a value that cannot be unpickled here: {error!r}"
            raise RankError(message, rank) from error
