"""Running async work from a program that may have an event loop of its own."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from rl_envs.support import outside_any_loop

T = TypeVar("T")

_TURNS_TO_SETTLE = 32  # more than any chain of ready awaits between an answer and the next request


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
