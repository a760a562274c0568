"""Call the user's code: on the right thread, within the time limit, and naming any fault."""

import asyncio
import functools
import inspect
import itertools
import types
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from rl_envs._errors import CallError, CallTimeout, described
from rl_envs._global_random import GlobalRandomCheck
from rl_envs._threads import Threads
from rl_envs._watchdog import Overdue, run_within

T = TypeVar("T")

# Reading the global generators takes longer than a quick reward, so it is soon done only at times.
_ALWAYS_CHECKED = 256
_CHECKED_EVERY = 31


@dataclass(frozen=True)
class CallSite:
    """What a message says before and after a call's fault. Its clock stops while `is_excused()`."""

    subject: str
    detail: str = ""
    is_excused: Callable[[], bool] = bool

    def fault(self, what: str, kind: type[CallError] = CallError) -> CallError:
        return kind(f"{self.subject} {what}{self.detail}")


class Caller:
    """Makes every call of a reward, a tool, an environment or an agent."""

    def __init__(self, timeout: float, concurrency: int, main_thread: Executor | None) -> None:
        self._timeout = timeout
        self._main_thread = main_thread
        self.shared_threads = Threads()
        self._global_random = GlobalRandomCheck()
        self._count = itertools.count()
        self._lateness = f"did not return within {timeout:g} s (reward_timeout)"
        # A semaphore belongs to one event loop, and a runner may be used on several in turn.
        self._slots_of = functools.lru_cache(maxsize=1)(lambda loop: asyncio.Semaphore(concurrency))

    @property
    def slots(self) -> asyncio.Semaphore:
        """One is held by each live environment, and by each async reward under way."""
        return self._slots_of(asyncio.get_running_loop())

    async def reward(self, function: Callable[[], Any], site: CallSite) -> Any:
        """A plain function is called on the main thread, and so one at a time."""
        if inspect.iscoroutinefunction(function):
            result = self.watched(function, site)
        elif self._main_thread is None:
            with outside_any_loop():  # It may call asyncio.run.
                result = self.watched(function, site)
        else:
            result = await asyncio.wrap_future(
                self._main_thread.submit(self.watched, function, site)
            )
        if not inspect.isawaitable(result):
            return result
        try:
            async with self.slots:
                return await self._wait(self._stepped(result, site), site)
        finally:
            if inspect.iscoroutine(result):  # It may have been cancelled before its turn.
                result.close()

    async def in_thread(self, function: Callable[[], Any], site: CallSite, threads: Threads) -> Any:
        """A plain function is called on one of the threads, where it holds up no other."""
        if inspect.iscoroutinefunction(function):
            result = self.watched(function, site)
        else:
            result = await self._wait(threads.run(lambda: self.watched(function, site)), site)
        if inspect.isawaitable(result):
            return await self._wait(self._stepped(result, site), site)
        return result

    def watched(self, function: Callable[[], T], site: CallSite) -> T:
        """Call it on this thread, where the watchdog interrupts it if this is the main one."""
        if (count := next(self._count)) < _ALWAYS_CHECKED or count % _CHECKED_EVERY == 0:
            function = functools.partial(self._global_random.call, function, site.subject)
        try:
            return run_within(self._timeout, function, f"{site.subject} {self._lateness}")
        except Overdue:
            raise site.fault(self._lateness, CallTimeout) from None
        except (Exception, SystemExit) as error:
            raise site.fault(f"raised {described(error)}") from error

    @types.coroutine
    def _stepped(self, awaitable: Awaitable[T], site: CallSite) -> Generator[Any, Any, T]:
        """Await it, watching each stretch between its own awaits, which could block the loop."""
        steps = awaitable.__await__()

        def advance(resume: Any, value: Any) -> tuple[bool, Any]:
            try:
                return False, resume(value)
            except StopIteration as stop:
                return True, stop.value

        step: tuple[Any, Any] = steps.send, None
        while True:
            is_done, value = self.watched(functools.partial(advance, *step), site)
            if is_done:
                return value
            try:
                step = steps.send, (yield value)
            except BaseException as error:
                step = steps.throw, error

    async def _wait(self, awaitable: Awaitable[T], site: CallSite) -> T:
        # Time passes in ticks, so a stretch for which something else blocks the loop is one tick.
        loop = asyncio.get_running_loop()
        tick = min(1.0, self._timeout / 4)
        timer: asyncio.TimerHandle

        def count_down(left: float) -> None:
            nonlocal timer
            if site.is_excused():
                timer = loop.call_later(tick, count_down, left)
            elif left > 0:
                timer = loop.call_later(tick, count_down, left - tick)
            else:
                limit.reschedule(loop.time())

        timer = loop.call_later(tick, count_down, self._timeout - tick)
        try:
            async with asyncio.timeout(None) as limit:
                return await awaitable
        except TimeoutError:
            raise site.fault(self._lateness, CallTimeout) from None
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            # Nobody cancelled this task, so the user's code raised that itself.
            raise site.fault(f"raised {described(error)}") from error
        finally:
            timer.cancel()


@contextmanager
def outside_any_loop() -> Iterator[None]:
    """Let an event loop run here, although one is running: a notebook's, or the trainer's."""
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)


async def all_of(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Their results in order. If one fails, the others are cancelled and waited for."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            if not task.cancelling():  # A second cancellation would cut its clean-up short.
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
