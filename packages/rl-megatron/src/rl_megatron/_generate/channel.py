"""What the ranks of a model group tell each other at every step, without waiting for it."""

import pickle
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rl_megatron._dist.agree import from_all
from rl_megatron._dist.ranks import Ranks, message_group
from rl_megatron._generate.interface import Request
from rl_megatron._generate.step import NO_DRAWS, Draws

_NEWS, _DRAWS = range(2)  # tags


@dataclass
class News:
    """What a rank's caller has done since the last step. It numbers its answers from 0."""

    requests: list[tuple[int, Request]] = field(default_factory=list)  # with the first number
    given_up: list[int] = field(default_factory=list)


class Round(NamedTuple):
    """What all ranks posted at one step: the news of those that had any, by rank."""

    news: dict[int, News]
    draws: Draws
    is_done: bool


class _Posted(NamedTuple):
    own: Round
    headers: list[Tensor]
    gather: Any
    sends: list[Any]


class Channel:
    """Every rank posts once a step, and all take the rounds in that order, maybe steps later.

    A round is one gather of three integers. News and draws follow from rank to rank, and only if
    there are any. The last stage's ranks all know what was drawn, so only the others are told.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.group = message_group(ranks.model)
        self._rank = self.group.rank()
        self._others = [rank for rank in range(self.group.size()) if rank != self._rank]
        is_last = from_all(ranks.pp.rank() == ranks.pp.size() - 1, self.group)
        self._is_last = is_last[self._rank]
        self._told = [rank for rank in self._others if ranks.holds_results and not is_last[rank]]
        self._posted: deque[_Posted] = deque()
        self._sends: deque[list[Any]] = deque()
        self._lead = ranks.pp.size()  # the most rounds that one rank is ahead of another

    def post(self, news: News, draws: Draws | None, is_done: bool) -> None:
        has_news = bool(news.requests or news.given_up)
        own = Round({self._rank: news} if has_news else {}, draws or NO_DRAWS, is_done)
        if not self._others:
            self._posted.append(_Posted(own, [], None, []))
            return
        sends = []
        sizes = [0, 0]
        if has_news:
            data = torch.frombuffer(bytearray(pickle.dumps(news)), dtype=torch.uint8)
            sends += [self.group.send([data], rank, _NEWS) for rank in self._others]
            sizes[_NEWS] = len(data)
        if self._told and len(own.draws.tokens):
            data = torch.from_numpy(own.draws.packed())
            sends += [self.group.send([data], rank, _DRAWS) for rank in self._told]
            sizes[_DRAWS] = len(data)
        header = torch.tensor([*sizes, is_done])
        headers = [torch.empty_like(header) for _ in range(self.group.size())]
        gather = dist.all_gather(headers, header, self.group, async_op=True)
        self._posted.append(_Posted(own, headers, gather, sends))

    def take(self) -> Round:
        own, headers, gather, sends = self._posted.popleft()
        if not self._others:
            return own
        gather.wait()
        news, draws, is_done = own
        for rank in self._others:
            news_bytes, draws_words, is_rank_done = headers[rank].tolist()
            is_done &= bool(is_rank_done)
            if news_bytes:
                news[rank] = pickle.loads(self._receive(news_bytes, torch.uint8, rank, _NEWS).data)
            if draws_words and not self._is_last:
                draws = Draws.unpacked(self._receive(draws_words, torch.int32, rank, _DRAWS))
        # A send ends when its receiver takes that round. Waiting sooner would stall the pipeline.
        self._sends.append(sends)
        self._await_sends(self._lead)
        return Round(dict(sorted(news.items())), draws, is_done)

    def drain(self) -> None:
        """Leave nothing under way. All ranks call this at the same step."""
        while self._posted:
            self.take()
        self._await_sends(0)

    def _await_sends(self, rounds_left: int) -> None:
        while len(self._sends) > rounds_left:
            for send in self._sends.popleft():
                send.wait()

    def _receive(self, size: int, dtype: torch.dtype, rank: int, tag: int) -> Any:
        data = torch.empty(size, dtype=dtype)
        self.group.recv([data], rank, tag).wait()
        return data.numpy()
