"""Threads on which async code calls plain functions.

No library has both things that are needed here. `concurrent.futures`, and so `asyncio.to_thread`,
joins its threads at exit, so a tool that hangs would keep the process alive. AnyIO picks any idle
worker, but an environment that holds a SQLite connection or a browser must stay on one thread.
"""

import asyncio
import queue
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    """A call never waits: it gets an idle thread, or a new one. Calls in turn share one thread."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._idle: list[None] = []  # One entry for each idle thread.
        self.stop = weakref.finalize(self, self._jobs.put, None)

    def run(self, function: Callable[[], T]) -> "asyncio.Future[T]":
        future = asyncio.get_running_loop().create_future()
        if self._idle:
            self._idle.pop()
        else:
            threading.Thread(target=_work, args=(self._jobs, self._idle), daemon=True).start()
        self._jobs.put((function, future))
        return future


def _work(jobs: "queue.SimpleQueue[Any]", idle: list[None]) -> None:
    while _do(jobs.get(), idle):
        pass
    jobs.put(None)  # For the next thread.


def _do(job: Any, idle: list[None]) -> bool:
    """A function of its own, so that an idle thread holds on to nothing of its last job."""
    if job is None:
        return False
    function, future = job
    try:
        outcome = future.set_result, function()
    except BaseException as error:
        outcome = future.set_exception, error
    idle.append(None)
    with suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(_settle, future, *outcome)
    return True


def _settle(future: "asyncio.Future[Any]", setter: Callable[[Any], None], value: Any) -> None:
    if not future.cancelled():
        setter(value)
