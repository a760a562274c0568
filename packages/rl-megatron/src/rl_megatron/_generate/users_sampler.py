"""A user's `Sampler`, seen as a `Generator`."""

import asyncio
from collections.abc import Iterable, Sequence

from torch import Tensor

from rl_envs.support import outside_any_loop
from rl_megatron._errors import InputError
from rl_megatron._generate.event_loop import settle
from rl_megatron._generate.interface import Answer, Generator, Request, Sampler


class SamplerAdapter(Generator):
    """Requests that are made together reach the sampler in one call, in their order."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._waiting: list[Request] = []
        self._call: asyncio.Task[Sequence[Sequence[Answer]]] | None = None

    async def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        with outside_any_loop():  # it may call asyncio.run
            self._sampler.load_weights(weights)

    async def generate(self, request: Request) -> Sequence[Answer]:
        if self._call is None:
            self._call = asyncio.create_task(self._sample_waiting())
        index = len(self._waiting)
        self._waiting.append(request)
        # Shielded, so that one episode's cancellation does not take the others' answers.
        return (await asyncio.shield(self._call))[index]

    async def _sample_waiting(self) -> Sequence[Sequence[Answer]]:
        await settle()
        requests, self._waiting = self._waiting, []
        self._call = None
        with outside_any_loop():
            groups = self._sampler.sample(requests)
        if len(groups) != len(requests):
            raise InputError("the sampler must return one answer for each seed of each request")
        return groups
