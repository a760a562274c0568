"""Which tokens each step of the engine computes. The ranks of a model group decide alike."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_megatron._generate.interface import Request
from rl_megatron._generate.pages import PagePool, PageTable


@dataclass(eq=False)
class PendingAnswer:
    """An answer on its way. `tokens` has the prompt, then what has been drawn."""

    name: object
    request: Request
    seed: int
    tokens: list[int]
    log_probs: list[float] = field(default_factory=list)
    kept_ids: list[list[int]] = field(default_factory=list)
    table: PageTable = field(default_factory=PageTable)

    @property
    def missing(self) -> int:
        """How many tokens must be computed before the next can be drawn."""
        return len(self.tokens) - self.table.stored


class EngineStep(NamedTuple):
    pieces: list[tuple[PendingAnswer, int]]  # each with its number of tokens
    copies: list[tuple[int, int]]  # of pages, from and to, which come first

    @property
    def drawing(self) -> list[PendingAnswer]:
        return [pending for pending, count in self.pieces if count == pending.missing]


class Scheduler:
    """Continuous batching: a step decodes all that it can, and fills up with pieces of prompts."""

    def __init__(self, pages: int, max_answers: int, max_tokens: int) -> None:
        self._pool = PagePool(pages)
        self._max_answers = max_answers
        self._max_tokens = max_tokens
        self._waiting: deque[PendingAnswer] = deque()
        self._running: list[PendingAnswer] = []  # oldest first

    def add(self, pending: PendingAnswer) -> None:
        self._waiting.append(pending)

    def remove(self, pending: PendingAnswer) -> None:
        if pending in self._running:
            self._running.remove(pending)
            self._pool.release(pending.table)
        else:
            self._waiting.remove(pending)

    def next_step(self) -> EngineStep:
        step = EngineStep([], [])
        budget = self._max_tokens
        all_fit = self._make_room()
        for pending in self._running:
            step.pieces.append((pending, max(1, min(pending.missing, budget))))
            budget -= step.pieces[-1][1]
        if all_fit:
            self._admit(step, budget)
        return step

    def finish(self, step: EngineStep) -> None:
        for pending, count in step.pieces:
            self._pool.record(pending.table, pending.tokens, count)

    def _make_room(self) -> bool:
        """If the cache is full, the youngest go back to wait. The oldest always gets to its end."""
        before = len(self._running)
        served = 0
        while served < len(self._running):
            pending = self._running[served]
            if self._pool.grow(pending.table, len(pending.tokens)):
                served += 1
            else:
                self._waiting.appendleft(self._running.pop())
                self._pool.release(self._waiting[0].table)
        return served == before

    def _admit(self, step: EngineStep, budget: int) -> None:
        # Answers to one prompt wait a step for the first to store it, and then share its pages.
        under_way = {pending.table.next_key(pending.tokens) for pending in self._running}
        put_off: list[PendingAnswer] = []
        while (
            self._waiting and budget > 0 and len(self._running) + len(put_off) < self._max_answers
        ):
            pending = self._waiting[0]
            pending.table, partial = self._pool.find(pending.tokens)
            key = pending.table.next_key(pending.tokens)
            full_pages = len(pending.table.pages)
            if key in under_way and pending.missing > 1:  # after this step it will find more
                put_off.append(self._waiting.popleft())
                continue
            if not self._pool.hold(pending.table, len(pending.tokens)):
                break
            if partial is not None:
                step.copies.append((partial, pending.table.pages[full_pages]))
            under_way.add(key)
            self._running.append(self._waiting.popleft())
            step.pieces.append((pending, min(pending.missing, budget)))
            budget -= step.pieces[-1][1]
        self._waiting.extendleft(reversed(put_off))
