"""Running async work from a program that may have an event loop of its own."""

import asyncio
import functools
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Executor, Future
from contextlib import suppress
from typing import Any, TypeVar

from rl_envs.support import outside_any_loop

T = TypeVar("T")

_TURNS_TO_SETTLE = 32  # more than any chain of ready awaits between an answer and the next request
_CLOSING_SECONDS = 30


class EventLoop:
    """One loop for a whole run, so that users' async code may keep its locks and connections."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()

    def run(self, work: Awaitable[T]) -> T:
        with outside_any_loop():
            return self._loop.run_until_complete(work)

    def close(self) -> None:
        self._loop.close()


async def settle() -> None:
    """Let the tasks that are ready run until they wait for something."""
    for _ in range(_TURNS_TO_SETTLE):
        await asyncio.sleep(0)


class BackgroundLoop(Executor):
    """A loop on a thread of its own, which goes on while the main thread trains.

    As an `Executor` it takes work for the main thread, which does that whenever it waits here.
    """

    def __init__(self) -> None:
        self._loop, self._is_closed = asyncio.new_event_loop(), False
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        future.add_done_callback(lambda _: self._jobs.put(None))
        return future

    def wait(self, future: Future[T]) -> T:
        while not future.done():
            if (job := self._jobs.get()) is not None:
                self._do(*job)
        return future.result()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.wait(self.start(work))

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        result: Future[T] = Future()
        self._jobs.put((result, functools.partial(function, *args, **kwargs)))
        if self._is_closed:
            result.cancel()
        return result

    def close(self, last: Callable[[], Awaitable[object]]) -> None:
        """Cancel what is under way and then await `last`, as far as that can be done soon."""

        async def end() -> None:
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=_CLOSING_SECONDS / 2)
            await last()

        self._is_closed = True
        while not self._jobs.empty():
            if (job := self._jobs.get()) is not None:
                job[0].cancel()
        with suppress(TimeoutError):
            self.start(end()).result(_CLOSING_SECONDS)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    @staticmethod
    def _do(result: Future[Any], function: Callable[[], Any]) -> None:
        if result.set_running_or_notify_cancel():
            try:
                with outside_any_loop():
                    result.set_result(function())
            except Exception as error:
                result.set_exception(error)
            except BaseException:  # Ctrl-C belongs to this thread
                result.set_exception(CancelledError())
                raise
