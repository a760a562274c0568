"""Running async work from a program that may have an event loop of its own.

`asyncio.Runner` and anyio's blocking portal would not do. Both wait without limit, when they close,
for users' code that hangs, and neither lets the waiting main thread take work from the loop or be
stopped by a signal in the middle of a plain reward.
"""

import asyncio
import functools
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from rl_envs.support import in_user_code, outside_any_loop
from rl_megatron._dist import signals
from rl_megatron._errors import InputError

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

    def close(self, last: Callable[[], Awaitable[object]] | None = None) -> None:
        try:
            if last is not None:
                self.run(last())
        finally:
            self._loop.close()


async def settle() -> None:
    """Let the tasks that are ready run until they wait for something."""
    loop = asyncio.get_running_loop()
    for _ in range(_TURNS_TO_SETTLE):
        await asyncio.sleep(0)
        # Idle turns would be most of a step's work on the host. asyncio has no public way to ask.
        if not getattr(loop, "_ready", True):
            return


async def until_stopped(work: Awaitable[T]) -> T:
    """Await it on the main thread. A signal to stop cancels it, and raises `Stopped`."""
    task = asyncio.ensure_future(work)

    def cancel() -> None:
        task.cancel()
        task.get_loop().call_soon_threadsafe(lambda: None)  # wakes the loop

    with _stoppable(cancel):
        if signals.received():
            cancel()
        return await task


@contextmanager
def _stoppable(cancel: Callable[[], object]) -> Iterator[None]:
    def react() -> None:
        cancel()
        if in_user_code():  # a plain reward may keep the main thread for minutes
            raise asyncio.CancelledError

    try:
        with signals.reacting(react):
            yield
    except (asyncio.CancelledError, CancelledError, InputError):
        signals.raise_if_received()  # a scheduler's signal also ends the processes that rewards use
        raise
    signals.raise_if_received()  # likewise, faults that were skipped


class BackgroundLoop(Executor):
    """A loop on a thread of its own, which goes on while the main thread trains.

    As an `Executor` it takes work for the main thread, which does that whenever it waits here.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._is_closed = False
        # None wakes the main thread, to see whether its wait is over.
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        future.add_done_callback(lambda _: self._jobs.put(None))
        return future

    def wait(self, future: Future[T]) -> T:
        """For work that can be given up. A signal to stop does that, and raises `Stopped`."""
        if future.done() and future.exception() is None:
            return future.result()
        with _stoppable(lambda: self._jobs.put(None)):
            self._serve(lambda: future.done() or bool(signals.received()))
            signals.raise_if_received()
            return future.result()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        self._serve((future := self.start(work)).done)
        return future.result()

    def _serve(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            if (job := self._jobs.get()) is not None:
                self._do(*job)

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
