"""A user's `Sampler`, seen as a `Generator`."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from rl_envs.support import outside_any_loop
from rl_megatron._dist.agree import together
from rl_megatron._errors import InputError
from rl_megatron._generate.event_loop import settle
from rl_megatron._generate.interface import Answer, Request, Sampler, StopReason
from rl_megatron._learner.learner import Learner


class SamplerAdapter:
    """Requests that are made together reach the sampler in one call, in their order."""

    def __init__(self, sampler: Sampler, policy: Learner, ends: frozenset[int]) -> None:
        self._sampler, self._policy, self._ends = sampler, policy, ends
        self._version: int | None = None
        self._waiting: list[Request] = []
        self._call: asyncio.Task[Sequence[Sequence[Answer]]] | None = None

    @asynccontextmanager
    async def serving(self, version: int) -> AsyncIterator[None]:
        if self._version != version:
            together(self._send_weights)
            self._version = version
        yield

    async def generate(self, request: Request) -> Sequence[Answer]:
        if self._call is None:
            self._call = asyncio.create_task(self._sample_waiting())
        index = len(self._waiting)
        self._waiting.append(request)
        answers = (await asyncio.shield(self._call))[index]
        return [self._completed(answer, request) for answer in answers]

    async def _sample_waiting(self) -> Sequence[Sequence[Answer]]:
        await settle()
        requests, self._waiting, self._call = self._waiting, [], None
        with outside_any_loop():
            groups = self._sampler.sample(requests)
        if [len(group) for group in groups] != [len(request.seeds) for request in requests]:
            raise InputError("the sampler must return one answer for each seed of each request")
        return groups

    def _send_weights(self) -> None:
        weights = self._policy.weights()
        try:
            with outside_any_loop():
                self._sampler.load_weights(weights)
        finally:
            for _ in weights:  # the other ranks need this one, whatever its sampler read
                pass

    def _completed(self, answer: Answer, request: Request) -> Answer:
        reason: StopReason = "length" if len(answer.tokens) >= request.max_new_tokens else "stop"
        if len(answer.tokens) and int(answer.tokens[-1]) in self._ends:
            reason = "end"
        return dataclasses.replace(
            answer, stop_reason=answer.stop_reason or reason, version=self._version
        )
