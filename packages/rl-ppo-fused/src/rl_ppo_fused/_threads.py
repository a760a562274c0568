"""Running on as many CPU threads as `torch.get_num_threads()` says."""

import ctypes
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

_NativeFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_native(function: int, argument: int, threads: int) -> None:
    """Calls the C function at address `function` on up to `threads` threads at once.

    They are torch's own OpenMP threads where possible. Those spin for a while after each torch
    operation, so a second pool would have to fight them for the cores.
    """
    if threads == 1:
        _NativeFunction(function)(argument)
    elif (openmp_parallel := _openmp_parallel()) is not None:
        openmp_parallel(function, argument, torch.get_num_threads(), 0)
    else:
        list(map_single_threaded(_NativeFunction(function), [argument] * threads))


def map_single_threaded(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`function` of each item, in order and without grad. Each call has one thread to itself.

    The bits of a BLAS product depend on how many threads share it.
    """
    threads = torch.get_num_threads()
    inference = torch.is_inference_mode_enabled()

    def call(item: T) -> R:
        with torch.inference_mode(inference), torch.no_grad():
            return function(item)

    if threads == 1:
        yield from map(call, items)
        return
    pool = _pool(os.getpid(), threads)
    futures = deque(pool.submit(call, item) for item in items)
    try:
        while futures:
            yield futures.popleft().result()
    finally:
        wait(futures)  # so that none is still writing when an error is raised


@functools.cache
def _openmp_parallel() -> Any:
    if not torch.backends.openmp.is_available():
        return None
    # GNU's entry point, which the Intel and LLVM runtimes export too.
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        entry.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        entry.restype = None
    return entry


@functools.lru_cache(maxsize=1)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Keyed by the process, because a fork copies the pool but not its threads."""
    everyone = threading.Barrier(threads)

    def settle(_: int) -> None:
        everyone.wait()
        torch.get_num_threads()  # a thread's first call resets its count, so it must come first
        torch.set_num_threads(1)

    pool = ThreadPoolExecutor(threads, thread_name_prefix="rl-ppo-fused")
    list(pool.map(settle, range(threads)))
    torch.set_num_threads(threads)  # the workers also changed the count that new threads start with
    return pool
