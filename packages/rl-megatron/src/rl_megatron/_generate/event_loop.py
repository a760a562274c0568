"""Running async work from a program that may have an event loop of its own."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_TURNS_TO_SETTLE = 32  # more than any chain of ready awaits between an answer and the next request


@contextmanager
def outside_any_loop() -> Iterator[None]:
    """Let a loop run here although one is running: a notebook's, or ours around a `Sampler`."""
    running = asyncio._get_running_loop()  # noqa: SLF001 (exported, for event loops' authors)
    asyncio._set_running_loop(None)  # noqa: SLF001
    try:
        yield
    finally:
        asyncio._set_running_loop(running)  # noqa: SLF001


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
