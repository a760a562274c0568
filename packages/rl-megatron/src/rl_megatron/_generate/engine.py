"""The built-in `Generator`: it samples on the trainer's own sharded weights.

The ranks that hold one copy of the model between them (TP × PP) are a *model group*. Each takes
requests from its own caller. Before every step they exchange messages, so that all run the same
scheduler on the same answers. Where EP spans model groups, all of those step together.
"""

import asyncio
import contextlib
import itertools
import math
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from rl_envs.support import described
from rl_megatron._config import Sampling
from rl_megatron._dist.agree import RankError, from_all, together
from rl_megatron._dist.ranks import message_group
from rl_megatron._errors import InputError, RunError
from rl_megatron._generate.event_loop import EventLoop, settle
from rl_megatron._generate.interface import Answer, Generator, Request, StopReason
from rl_megatron._generate.pages import PAGE, pages_for
from rl_megatron._generate.rules import RequestRules
from rl_megatron._generate.runner import ModelRunner, Token, cache_pages
from rl_megatron._generate.scheduler import EngineStep, PendingAnswer, Scheduler
from rl_megatron._learner.network import Network

_IDLE_SECONDS = 0.002  # between looks for another rank's requests


@dataclass
class _Message:
    """What one rank tells its model group. An answer's number counts that rank's answers."""

    requests: list[tuple[int, Request]] = field(default_factory=list)  # with the first number
    given_up: list[int] = field(default_factory=list)
    tokens: list[Token] | None = None  # of the last step, from one rank of the last stage
    is_done: bool = False


class Engine(Generator):
    needs_weights = False  # it reads the trainer's own

    def __init__(self, network: Network, settings: Sampling, tokenizer: Any | None) -> None:
        self._network = network
        self._settings = settings
        self._rules = RequestRules(network.spec, tokenizer)
        ranks = network.ranks
        self._group = message_group(ranks.model)
        spans_groups = ranks.tp.size() % ranks.ep.size() and network.spec.experts
        self._peers = message_group(dist.group.WORLD) if spans_groups else None
        self._service: _Service | None = None

    @asynccontextmanager
    async def serving(self, version: int) -> AsyncIterator[None]:
        self._service = _Service(
            self._network, self._settings, self._rules, (self._group, self._peers), version
        )
        stepping = asyncio.create_task(self._service.run())
        try:
            yield
        finally:
            self._service.close()
            self._service = None  # the cache goes with it
            await stepping  # the group's other ranks need this one until they are done too

    async def generate(self, request: Request) -> Sequence[Answer]:
        if self._service is None:
            raise RunError("the engine is not serving")
        return await asyncio.gather(*self._service.submit(self._rules.checked(request)))

    def sample(self, requests: Sequence[Request], version: int) -> list[Sequence[Answer]]:
        """Every rank passes all the requests, and gets all the answers."""
        checked = together(lambda: [self._rules.checked(request) for request in requests])
        if len(set(from_all(zlib.crc32(repr(checked).encode())))) > 1:
            raise InputError("the ranks passed different requests; each must pass them all")
        ranks = dist.get_world_size()

        async def my_share() -> list[Sequence[Answer]]:
            async with self.serving(version):
                return await asyncio.gather(*map(self.generate, checked[dist.get_rank() :: ranks]))

        with contextlib.closing(EventLoop()) as events:
            shares = from_all(together(lambda: events.run(my_share())))
        return [shares[index % ranks][index // ranks] for index in range(len(checked))]


class _Service:
    """The engine's state for one version of the weights."""

    def __init__(
        self, network: Network, settings: Sampling, rules: RequestRules, groups: Any, version: int
    ) -> None:
        group, self._peers = groups
        self._rules = rules
        self._group = group
        self._version = version
        self._sends_tokens = network.ranks.holds_results
        self._rank = group.rank()
        max_answers = settings.batch_size * group.size()
        # The ranks' schedulers must decide alike, so all use the smallest cache.
        self._pages = min(from_all(cache_pages(network, settings.cache_gib, max_answers), group))
        self._scheduler = Scheduler(self._pages, max_answers, network.config.layout.max_tokens)
        self._network = network
        self._pending: dict[object, PendingAnswer] = {}
        self._answers: dict[int, asyncio.Future[Answer]] = {}
        self._asked = 0
        self._outbox = _Message()
        self._has_message = asyncio.Event()
        self._is_done = False
        self._failure: Exception | None = None

    def submit(self, request: Request) -> list[asyncio.Future[Answer]]:
        if self._failure is not None:
            raise self._failure
        if pages_for(tokens := len(request.prompt) + request.max_new_tokens - 1) > self._pages:
            raise InputError(
                f"a prompt of {len(request.prompt):,} tokens and its answer need room for "
                f"{tokens:,} in the KV cache, which has {self._pages * PAGE:,}; raise "
                "sampling.cache_gib, or lower sampling.max_new_tokens"
            )
        futures = [asyncio.get_running_loop().create_future() for _ in request.seeds]
        self._outbox.requests.append((self._asked, request))
        self._answers.update(zip(itertools.count(self._asked), futures))
        self._asked += len(futures)
        self._has_message.set()
        return futures

    def close(self) -> None:
        self._is_done = True
        for future in self._answers.values():
            future.cancel()
        self._has_message.set()

    async def run(self) -> None:
        try:
            runner = ModelRunner(self._network, self._pages, self._rules.vocab_size)
            step = EngineStep([], [])
            while True:
                await settle()  # so that an episode's next turn joins this step
                is_done = self._exchange(step)
                step = self._scheduler.next_step()
                is_done, has_work = self._with_peers(is_done, bool(step.pieces))
                if is_done:
                    return
                if has_work:
                    tokens = runner.run(step)
                    self._outbox.tokens = tokens if self._sends_tokens else None
                else:
                    await self._idle()
        except Exception as error:
            # The group's ranks find a `RunError` together. Any other may be this rank's alone.
            shared = isinstance(error, RunError) and self._peers is None
            self._failure = error if shared else RankError(f"sampling failed: {described(error)}")
            for future in self._answers.values():
                if not future.done():
                    future.set_exception(self._failure)
            raise self._failure from (None if shared else error)

    def _with_peers(self, is_done: bool, has_work: bool) -> tuple[bool, bool]:
        """Whether all are done, and whether any has work: its tokens need this rank's experts."""
        if self._peers is None:
            return is_done, has_work
        dist.all_reduce(flags := torch.tensor([not is_done, has_work]).int(), group=self._peers)
        return not flags[0], bool(flags[1])

    async def _idle(self) -> None:
        is_alone = self._group.size() == 1 and self._peers is None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if is_alone else _IDLE_SECONDS):
                await self._has_message.wait()

    def _exchange(self, last: EngineStep) -> bool:
        """Take in the last step's tokens and all ranks' requests. Returns whether all are done."""
        mine, self._outbox = self._outbox, _Message()
        self._has_message.clear()
        mine.is_done = self._is_done
        mine.given_up = [number for number, future in self._answers.items() if future.done()]
        everyone = from_all(mine, self._group)
        drawing = last.drawing  # before `finish` changes what is missing
        self._scheduler.finish(last)
        for rank, message in enumerate(everyone):
            for pending, token in zip(drawing, message.tokens or (), strict=False):
                self._extend(pending, token)
            for first, request in message.requests:
                for number, seed in enumerate(request.seeds, first):
                    pending = PendingAnswer((rank, number), request, seed, list(request.prompt))
                    self._pending[pending.name] = pending
                    self._scheduler.add(pending)
        for rank, message in enumerate(everyone):
            for number in message.given_up:
                self._retire((rank, number), None)
        return all(message.is_done for message in everyone)

    def _extend(self, pending: PendingAnswer, token: Token) -> None:
        if not math.isfinite(token.log_prob):
            raise RunError(f"the sampler's logits are not finite at position {len(pending.tokens)}")
        pending.tokens.append(token.id)
        pending.log_probs.append(token.log_prob)
        pending.kept_ids.append(token.kept_ids)
        if reason := self._rules.stop_reason(pending.request, pending.tokens):
            self._retire(pending.name, reason)

    def _retire(self, name: Any, reason: StopReason | None) -> None:
        if (pending := self._pending.pop(name, None)) is None:
            return
        self._scheduler.remove(pending)
        rank, number = name
        request = pending.request
        if rank == self._rank and not (future := self._answers.pop(number)).done():
            narrowed = request.temperature > 0 and (request.top_p < 1 or request.top_k is not None)
            tokens = pending.tokens[len(request.prompt) :]
            kept = pending.kept_ids if narrowed else None
            size = self._rules.vocab_size
            future.set_result(Answer(tokens, pending.log_probs, kept, reason, self._version, size))
