"""The built-in `Generator`: it samples on the trainer's own sharded weights.

The ranks that hold one copy of the model between them (TP × PP) are a *model group*. Each takes
requests from its own caller and tells the others, so that all run the same scheduler on the same
answers. Where EP spans model groups, all of those step together.
"""

import asyncio
import contextlib
import dataclasses
import functools
import zlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import torch
import torch.distributed as dist

from rl_envs.support import described
from rl_megatron._config import Layout, Sampling
from rl_megatron._dist.agree import RankError, from_all, together
from rl_megatron._dist.ranks import message_group
from rl_megatron._dist.shares import all_results, own_share
from rl_megatron._errors import InputError, RunError
from rl_megatron._generate.answers import PackedIds, PendingAnswer
from rl_megatron._generate.cache_size import cache_size, longest_sequence
from rl_megatron._generate.channel import Channel, News, Round
from rl_megatron._generate.drafts import Drafter
from rl_megatron._generate.endings import Endings
from rl_megatron._generate.event_loop import EventLoop, settle
from rl_megatron._generate.interface import Answer, Generator, Request, StopReason
from rl_megatron._generate.prompts import read_prompts
from rl_megatron._generate.recorded import padded_size, recorded_tokens
from rl_megatron._generate.rules import RequestRules, keeps_ids
from rl_megatron._generate.runner import ModelRunner
from rl_megatron._generate.scheduler import ScheduledStep, Scheduler
from rl_megatron._generate.step import EngineStep
from rl_megatron._learner.network import Network

_IDLE_SECONDS = 0.002  # between looks for another rank's requests

# For `_step_cost`. The arithmetic of this many rows takes as long as reading the weights.
_FIXED_ROWS = {"cpu": 12, "cuda": 64}
_UNPADDED_SHARE = 0.15  # of a row's cost: attention, which padding does not pay for
_UNHIDDEN_SHARE = 0.2  # of a row's cost, which is paid even while a step waits for the weights


class Engine(Generator):
    """Continuous batching over a paged cache, with speculation.

    Attributes:
        counts: Of this rank's model group so far: "steps", and tokens "drafted" and "kept".
    """

    needs_weights = False  # it reads the trainer's own

    def __init__(self, network: Network, settings: Sampling, tokenizer: Any | None) -> None:
        self.network = network
        self.settings = settings
        self.rules = RequestRules(network.spec, tokenizer)
        self.endings = Endings(self.rules, tokenizer)
        self.counts: Counter[str] = Counter()
        ranks = network.ranks
        self.channel = Channel(ranks)
        spans_groups = ranks.tp.size() % ranks.ep.size() and network.spec.experts
        # One rank of every model group, all of one stage, so that no stage waits for another.
        self.peers = message_group(ranks.replicas) if spans_groups else None
        self.idle_runner: ModelRunner | None = None  # it holds recorded steps, but no memory
        self._reported: Counter[str] = Counter()
        self._service: _Service | None = None

    @property
    def longest_sequence(self) -> int:
        """While it serves: the most tokens that a prompt and its answer may have together."""
        return self._serving().longest_sequence

    @asynccontextmanager
    async def serving(self, version: int) -> AsyncIterator[None]:
        self._service = _Service(self, version)
        stepping = asyncio.create_task(self._service.run())
        try:
            yield
        finally:
            self._service.close()
            self._service = None  # the cache goes with it
            await stepping  # the group's other ranks need this one until they are done too

    async def generate(self, request: Request) -> Sequence[Answer]:
        return await asyncio.gather(*self._serving().submit(self.rules.checked(request)))

    def sample(self, requests: Sequence[Request], version: int) -> list[Sequence[Answer]]:
        """Every rank passes all the requests, and gets all the answers."""
        checked = together(lambda: [self.rules.checked(request) for request in requests])
        if len(set(from_all(zlib.crc32(repr(checked).encode())))) > 1:
            raise InputError("the ranks passed different requests; each must pass them all")

        async def my_share() -> list[Sequence[Answer]]:
            async with self.serving(version):
                return await asyncio.gather(*map(self.generate, own_share(checked)))

        with contextlib.closing(EventLoop()) as events:
            groups = all_results(together(lambda: events.run(my_share())))
        return [list(map(_with_lists, group)) for group in groups]

    def take_metrics(self) -> dict[str, float]:
        """Of all ranks' work since the last call, which they make together."""
        # Each rank of a model group counts the same, which leaves a share as it is.
        total: Counter[str] = sum(from_all(self.counts - self._reported), Counter())
        self._reported = self.counts.copy()
        return {"drafts_kept": total["kept"] / total["drafted"]} if total["drafted"] else {}

    def _serving(self) -> "_Service":
        if self._service is None:
            raise RunError("the engine is not serving")
        return self._service


class _Service:
    """The engine's state for one version of the weights."""

    def __init__(self, engine: Engine, version: int) -> None:
        self._engine = engine
        self._version = version
        network = engine.network
        layout = network.config.layout
        group = engine.channel.group
        self._rank = group.rank()
        max_answers = engine.settings.batch_size * group.size()
        self._size = cache_size(network, engine.settings.cache_gib, max_answers, group)
        self.longest_sequence = min(network.spec.context_length, longest_sequence(self._size))
        self._overlap = _overlap(layout)
        cost = functools.cache(functools.partial(_step_cost, network, self._size.states > 0))
        drafter = Drafter(cost) if engine.settings.speculate else None
        self._scheduler = Scheduler(
            self._size,
            max_answers,
            layout.token_limit,
            engine.endings,
            drafter,
            engine.counts,
            self._overlap,
        )
        self._pending: dict[tuple[int, int], PendingAnswer] = {}
        self._futures: dict[int, asyncio.Future[Answer]] = {}
        self._asked = 0
        self._news = News()
        self._has_news = asyncio.Event()
        self._is_done = False
        self._failure: Exception | None = None

    def submit(self, request: Request) -> list[asyncio.Future[Answer]]:
        if self._failure is not None:
            raise self._failure
        if (tokens := len(request.prompt) + request.max_new_tokens) > self.longest_sequence:
            raise InputError(
                f"a prompt of {len(request.prompt):,} tokens and its answer need room for "
                f"{tokens - 1:,} in the KV cache, which has {self.longest_sequence - 1:,}; raise "
                "sampling.cache_gib, or lower sampling.max_new_tokens"
            )
        futures = [asyncio.get_running_loop().create_future() for _ in request.seeds]
        self._news.requests.append((self._asked, request))
        for number, future in enumerate(futures, self._asked):
            self._futures[number] = future
            future.add_done_callback(functools.partial(self._on_done, number))
        self._asked += len(futures)
        self._has_news.set()
        return futures

    def close(self) -> None:
        self._is_done = True
        for future in self._futures.values():
            future.cancel()
        self._has_news.set()

    async def run(self) -> None:
        engine = self._engine
        try:
            runner = self._take_runner()
            await self._step_until_done(runner)
            engine.idle_runner = runner.put_aside()
        except Exception as error:
            # The group's ranks find a `RunError` together. Any other may be this rank's alone.
            shared = isinstance(error, RunError) and self._engine.peers is None
            self._failure = error if shared else RankError(f"sampling failed: {described(error)}")
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(self._failure)
            if shared:
                self._engine.channel.drain()
            raise self._failure from (None if shared else error)

    def _take_runner(self) -> ModelRunner:
        """The last round's, with its recordings, if it still fits. Else a new one."""
        engine = self._engine
        runner, engine.idle_runner = engine.idle_runner, None
        fits = runner is not None and runner.fits(self._size)
        # A first recording's check makes exchanges, so peers must come to it at the same step.
        if engine.peers is not None:
            fits = all(from_all(fits, engine.peers))
        if runner is not None and fits:
            return runner
        return ModelRunner(engine.network, self._size, engine.rules.vocab_size)

    async def _step_until_done(self, runner: ModelRunner) -> None:
        """A step's result is taken in `overlap` steps later, at the same point on every rank.

        So the first stage has begun that many steps by the time it needs one from the last.
        """
        engine = self._engine
        under_way: deque[ScheduledStep | None] = deque([None])
        draws = None
        while True:
            await settle()  # so that an episode's next turn joins this step
            news, self._news = self._news, News()
            self._has_news.clear()
            engine.channel.post(news, draws, self._is_done)
            is_done = False
            if len(under_way) == self._overlap:
                posted = engine.channel.take()
                self._take_in(under_way.popleft(), posted)
                is_done = posted.is_done
            scheduled = self._scheduler.next_step()
            is_done, has_work, step = self._with_peers(is_done, scheduled)
            if is_done:
                engine.channel.drain()
                return
            under_way.append(scheduled if has_work else None)
            draws = runner.run(step) if has_work else None
            engine.counts["steps"] += has_work
            if not any(under_way):
                await self._idle()

    def _with_peers(self, is_done: bool, scheduled: ScheduledStep) -> tuple[bool, bool, EngineStep]:
        """Whether all are done, whether any has tokens for this rank's experts, and the step."""
        has_work = len(scheduled.lanes) > 0
        if (peers := self._engine.peers) is None:
            return is_done, has_work, scheduled.step
        facts = torch.tensor([not is_done, has_work, recorded_tokens(scheduled.step)])
        dist.all_reduce(facts, dist.ReduceOp.MAX, peers)
        any_goes_on, any_has_work, tokens = facts.tolist()
        return not any_goes_on, bool(any_has_work), scheduled.step._replace(peer_tokens=tokens)

    async def _idle(self) -> None:
        is_alone = self._engine.channel.group.size() == 1 and self._engine.peers is None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if is_alone else _IDLE_SECONDS):
                await self._has_news.wait()

    def _on_done(self, number: int, _: object) -> None:
        if number in self._futures:  # its caller has cancelled it
            self._news.given_up.append(number)
            self._has_news.set()

    def _take_in(self, scheduled: ScheduledStep | None, posted: Round) -> None:
        if scheduled is not None:
            for answer, reason in self._scheduler.finish(scheduled, posted.draws):
                self._deliver(answer, reason)
        asked = [(rank, *each) for rank, news in posted.news.items() for each in news.requests]
        if asked:
            self._add(asked)
        for rank, news in posted.news.items():
            for number in news.given_up:
                if (unwanted := self._pending.pop((rank, number), None)) is not None:
                    self._scheduler.give_up(unwanted)
                    if rank == self._rank:
                        del self._futures[number]

    def _add(self, asked: list[tuple[int, int, Request]]) -> None:
        """Each request comes with the rank that asked, and the number of its first answer."""
        engine = self._engine
        requests = [request for _, _, request in asked]
        prompts = read_prompts(engine.network, requests, engine.channel.group)
        for (rank, first, request), prompt in zip(asked, prompts, strict=True):
            needs_ids = rank == self._rank and keeps_ids(request)
            for number, seed in enumerate(request.seeds, first):
                kept_ids: Any = [] if needs_ids else None
                answer = PendingAnswer((rank, number), request, prompt, seed, kept_ids)
                self._pending[answer.name] = answer
                self._scheduler.add(answer)

    def _deliver(self, answer: PendingAnswer, reason: StopReason) -> None:
        rank, number = answer.name
        if self._pending.pop(answer.name, None) is None or rank != self._rank:
            return
        if not (future := self._futures.pop(number)).done():
            tokens = answer.tokens.tolist()
            log_probs = answer.log_probs.tolist()
            size = self._engine.rules.vocab_size
            kept_ids = None if answer.kept_ids is None else PackedIds(answer.kept_ids)
            future.set_result(Answer(tokens, log_probs, kept_ids, reason, self._version, size))


def _with_lists(answer: Answer) -> Answer:
    if answer.kept_ids is None:
        return answer
    return dataclasses.replace(answer, kept_ids=list(answer.kept_ids))


def _step_cost(network: Network, has_states: bool, rows: int) -> float:
    """A step's time in that of one row. It is no measurement, so drafts follow from counts."""
    device = network.ranks.device.type
    # With recurrent states, the kept part of a failed draft is computed twice.
    fixed = _FIXED_ROWS[device] / (2 if has_states else 1)
    padded = padded_size(rows, device, network.ranks.tp.size()) or rows
    work = (1 - _UNPADDED_SHARE) * padded + _UNPADDED_SHARE * rows
    # Reading and arithmetic mostly overlap, so the longer of the two sets the time.
    return max(fixed + _UNHIDDEN_SHARE * work, fixed / 2 + work)


def _overlap(layout: Layout) -> int:
    """How many steps are under way at once: one for each pipeline stage.

    With virtual stages a step comes back to the first rank, which therefore stays with it.
    """
    return layout.pp if layout.vpp == 1 else 1
