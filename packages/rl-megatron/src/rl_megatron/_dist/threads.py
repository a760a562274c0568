"""Work whose bits must not depend on the thread count: each piece runs on one thread."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Piece = TypeVar("Piece")
Result = TypeVar("Result")


def each_on_one_thread(
    work: Callable[[Piece], Result], pieces: Sequence[Piece], device: torch.device
) -> list[Result]:
    """`work` on each piece, without autograd; on a CPU, as many at once as torch has threads."""
    run = torch.no_grad()(work)
    threads = torch.get_num_threads()
    if device.type != "cpu" or threads == 1:
        return [run(piece) for piece in pieces]
    return list(_pool(threads, os.getpid()).map(run, pieces))


@functools.cache
def _pool(threads: int, _process: int) -> ThreadPoolExecutor:
    pool, started = ThreadPoolExecutor(threads), threading.Barrier(threads)

    def narrow(_: int) -> None:
        torch.get_num_threads()  # runs torch's lazy set-up, which would undo the next line
        torch.set_num_threads(1)
        started.wait()

    list(pool.map(narrow, range(threads)))
    torch.set_num_threads(threads)  # the count is per thread, but new threads take the last one set
    return pool
