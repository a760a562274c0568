"""torch's matrix products into float32, and giving each of them a thread to itself."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from .._common.devices import kernel_name

T = TypeVar("T")
R = TypeVar("R")


def operand_dtype(weight: Tensor) -> torch.dtype:
    """Half precision is widened on a CPU, which is slow at it unless it `multiplies_pairs`."""
    return weight.dtype if weight.is_cuda else torch.float32


def multiplies_pairs(weight: Tensor) -> bool:
    """Whether a CPU multiplies this weight faster in bfloat16, two columns at a time."""
    if weight.dtype != torch.bfloat16 or kernel_name(weight.device) != "numba":
        return False
    from .._runtime.llvm import HAS_PAIRS  # this imports numba

    in_pairs = weight.numel() > 0 and weight.shape[1] % 2 == 0 and weight.stride(1) == 1
    # Without oneDNN, torch's bfloat16 product is a plain loop.
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return HAS_PAIRS and in_pairs and bool(has_onednn)


def multiply(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """`left @ right` in float32. Passing `out` also keeps autocast away."""
    if out is None:
        out = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    if left.dtype == torch.float32:
        return torch.addmm(out, left, right, out=out) if add else torch.mm(left, right, out=out)
    if left.is_cpu and left.dtype == torch.bfloat16:
        # Here torch has only a product that rounds its result. That will do for a gradient.
        term = torch.mm(left, right, out=left.new_empty(out.shape))
        return out.add_(term) if add else out.copy_(term)
    if add:
        return torch.addmm(out, left, right, out_dtype=torch.float32, out=out)
    return torch.mm(left, right, out_dtype=torch.float32, out=out)


def add_quietly(total: Tensor, term: Tensor) -> Tensor:
    """`total.add_(term)`, without waking torch's CPU threads while the blocks have the cores."""
    if not total.is_cpu:
        return total.add_(term)
    with np.errstate(all="ignore"):
        np.add(total.numpy(), term.numpy(), out=total.numpy())
    return total


def map_single_threaded(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`function` of each item, in order and without grad. Each call has one thread to itself.

    The bits of a BLAS product depend on how many threads share it.
    """
    threads = torch.get_num_threads()
    # Grad modes belong to a thread, so the workers must be told the caller's.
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


@functools.lru_cache(maxsize=1)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Keyed by the process, because a fork copies the pool but not its threads."""
    everyone = threading.Barrier(threads)

    def settle(_: int) -> None:
        # So that each thread gets exactly one of these calls.
        everyone.wait()
        torch.get_num_threads()  # a thread's first call resets its count, so it must come first
        torch.set_num_threads(1)

    pool = ThreadPoolExecutor(threads, thread_name_prefix="rl-ppo-fused")
    list(pool.map(settle, range(threads)))
    torch.set_num_threads(threads)  # the workers also changed the count that new threads start with
    return pool
