"""Runs a `Generator` for the trainer: in turn with training, or beside it."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar

from torch import Tensor

from rl_megatron._dist.agree import together
from rl_megatron._errors import InputError
from rl_megatron._generate.engine import Engine
from rl_megatron._generate.event_loop import BackgroundLoop, EventLoop, until_stopped
from rl_megatron._generate.interface import Answer, Generator, Request, StopReason
from rl_megatron._learner.learner import ShardedModel

T = TypeVar("T")

_CLOSING_SECONDS = 15  # for unfinished episodes to close their environments


class GeneratorDriver:
    """All ranks make the same calls, on their main threads, with one `start` open at a time.

    Args:
        ends: The ids that end an answer.

    Attributes:
        main_thread: If episodes run on another thread, it takes their work for the main one.
        seeds_by_position: Whether a token's random numbers come from the seed and its position,
            and not from a stream that starts anew with each request.
    """

    def __init__(self, generator: Generator, policy: ShardedModel, ends: frozenset[int]) -> None:
        self.generator = generator
        self.seeds_by_position = isinstance(generator, Engine)
        self._lasting: set[asyncio.Task[Any]] = set()
        self._policy = policy
        self._ends = ends
        self._is_open = False
        self._version: int | None = None
        self._events: EventLoop | BackgroundLoop
        self.main_thread: Executor | None = None
        if generator.overlaps_training:
            self._events = self.main_thread = BackgroundLoop()
        else:
            self._events = EventLoop()

    def start(self, version: int, work: Callable[[], Awaitable[T]]) -> Callable[[], T]:
        """Begin `work` with the policy's current weights. Call the result to wait for it."""
        generator = self.generator
        events = self._events
        self._ensure_open()
        if generator.needs_weights and self._version != version:
            self._send_weights(version)
        self._version = version

        async def served() -> T:
            async with generator.serving(version):
                # Signals reach only the main thread. A background loop's `wait` sees to them.
                return await (work() if self.main_thread else until_stopped(work()))

        if isinstance(events, BackgroundLoop):
            future = events.start(served())
            return lambda: together(lambda: events.wait(future))
        result = together(lambda: events.run(served()))
        return lambda: result

    async def generate(self, request: Request) -> Sequence[Answer]:
        """For the `work` of `start` to call."""
        answers = await self.generator.generate(request)
        if len(answers) != len(request.seeds):
            raise InputError("the sampler must return one answer for each seed of each request")
        return [self._completed(answer, request) for answer in answers]

    @property
    def runs_beside_training(self) -> bool:
        """Whether the work of `start` goes on after that has returned."""
        return self.main_thread is not None

    def recall_weights(self, version: int) -> bool:
        """Whether it still has these earlier weights. If so, the next `start` must name them."""
        return False

    def take_metrics(self) -> dict[str, float]:
        """What the built-in engine has counted since the last call."""
        return self.generator.take_metrics() if isinstance(self.generator, Engine) else {}

    def lasting_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """For the `work` of `start` to begin a task that outlives it. `close` cancels it."""
        task = asyncio.create_task(work)
        self._lasting.add(task)
        task.add_done_callback(self._lasting.discard)
        return task

    def close(self) -> None:
        self._events.close(self._close)

    async def _close(self) -> None:
        if tasks := set(self._lasting):
            for task in tasks:
                if not task.cancelling():  # a second cancellation would cut its clean-up short
                    task.cancel()
            await asyncio.wait(tasks, timeout=_CLOSING_SECONDS)
        await self.generator.close()

    def _ensure_open(self) -> None:
        if not self._is_open:
            self._open()
            self._is_open = True

    def _open(self) -> None:
        together(lambda: self._events.run(self.generator.open()))

    def _send_weights(self, version: int) -> None:
        together(lambda: self._stream(lambda each: self.generator.load_weights(each, version)))

    def _stream(
        self, take: Callable[[Iterable[tuple[str, Tensor]]], Coroutine[Any, Any, None]]
    ) -> None:
        weights = passed = self._policy.weights()
        if (main_thread := self.main_thread) is not None:
            # Gathering a tensor is a collective, which belongs on the main thread.
            passed = iter(lambda: main_thread.submit(next, weights, None).result(), None)
        try:
            self._events.run(take(passed))
        finally:
            for _ in weights:  # the other ranks need this one, whatever its generator read
                pass

    def _completed(self, answer: Answer, request: Request) -> Answer:
        reason: StopReason = "length" if len(answer.tokens) >= request.max_new_tokens else "stop"
        if len(answer.tokens) and int(answer.tokens[-1]) in self._ends:
            reason = "end"
        version = self._version if answer.version is None else answer.version
        return dataclasses.replace(
            answer, stop_reason=answer.stop_reason or reason, version=version
        )
