"""Where a run's episodes are played: in turn with training, or beside it."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import Executor
from typing import Protocol, TypeVar

from rl_megatron._dist.agree import together
from rl_megatron._errors import Halt
from rl_megatron._generate.event_loop import EventLoop, until_stopped
from rl_megatron._generate.interface import Answer, Generator, Request

T = TypeVar("T")


class SourceFailed(Halt):
    """No more answers can be had, but the trainer is sound, so the run can still save."""


class Source(Protocol):
    """All ranks make the same calls, on their main threads, with one `start` open at a time."""

    main_thread: Executor | None  # if `play` runs on another

    def start(self, version: int, play: Callable[[], Awaitable[T]]) -> Callable[[], T]:
        """Begin `play` with the policy's current weights. Call the result to wait for it."""

    async def generate(self, request: Request, key: Hashable) -> Sequence[Answer]:
        """For `play` to call. Requests with one key share a prefix."""

    def close(self) -> None: ...


class InTurn:
    """A `Generator` that needs the trainer's ranks, so it is done before they go on."""

    main_thread: Executor | None = None

    def __init__(self, generator: Generator) -> None:
        self._generator, self._events = generator, EventLoop()

    def start(self, version: int, play: Callable[[], Awaitable[T]]) -> Callable[[], T]:
        async def served() -> T:
            async with self._generator.serving(version):
                return await until_stopped(play())

        result = together(lambda: self._events.run(served()))
        return lambda: result

    async def generate(self, request: Request, key: Hashable) -> Sequence[Answer]:
        return await self._generator.generate(request)

    def close(self) -> None:
        self._events.close()
