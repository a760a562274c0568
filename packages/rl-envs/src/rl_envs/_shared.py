"""A server that episodes share. It runs while any of them does, so nobody has to close it."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedContext(Generic[T]):
    """Enters `make()` for the first user, and leaves it after the last.

    Past `most_uses`, new users get a new one, for a server that keeps something of each.
    """

    def __init__(
        self, make: Callable[[], AbstractAsyncContextManager[T]], most_uses: float = math.inf
    ) -> None:
        self._make = make
        self._most_uses = most_uses
        self._open: dict[asyncio.AbstractEventLoop, _Holder[T]] = {}

    @asynccontextmanager
    async def use(self) -> AsyncIterator[T]:
        loop = asyncio.get_running_loop()
        holder = self._open.get(loop)
        if holder is None or holder.uses >= self._most_uses or holder.task.done():
            holder = self._open[loop] = _Holder(self._make())
        holder.uses += 1
        holder.users += 1
        try:
            yield await holder.value()
        finally:
            holder.users -= 1
            if not holder.users:
                if self._open.get(loop) is holder:
                    del self._open[loop]
                await holder.close()


class _Holder(Generic[T]):
    """Holds the context in a task of its own, since AnyIO's must end in the task that began it."""

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self.uses = 0
        self.users = 0
        self._entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._released = asyncio.Event()
        self.task = asyncio.create_task(self._hold(context))

    async def _hold(self, context: AbstractAsyncContextManager[T]) -> None:
        async with context as value:
            self._entered.set_result(value)
            await self._released.wait()

    async def value(self) -> T:
        if not self._entered.done():
            either: list[asyncio.Future[Any]] = [self._entered, self.task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.task.done():
            self.task.result()  # Raises what kept it from starting.
        return self._entered.result()

    async def close(self) -> None:
        self._released.set()
        if not self._entered.done():  # Its start may hang, and nobody waits for it any more.
            self.task.cancel()
        await asyncio.wait([self.task])
        if not self.task.cancelled():
            self.task.result()
