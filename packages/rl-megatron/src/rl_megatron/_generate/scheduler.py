"""Which tokens each step of the engine computes. The ranks of a model group decide alike."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_megatron._generate.interface import Request
from rl_megatron._generate.pages import PagePool, PageTable


@dataclass(eq=False)
class Draft:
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


class Step(NamedTuple):
    pieces: list[tuple[Draft, int]]  # each with its number of tokens
    copies: list[tuple[int, int]]  # of pages, from and to, which come first

    @property
    def drawing(self) -> list[Draft]:
        return [draft for draft, count in self.pieces if count == draft.missing]


class Scheduler:
    """Continuous batching: a step decodes all that it can, and fills up with pieces of prompts."""

    def __init__(self, pages: int, max_drafts: int, max_tokens: int) -> None:
        self._pool, self._max_drafts, self._max_tokens = PagePool(pages), max_drafts, max_tokens
        self._waiting: deque[Draft] = deque()
        self._running: list[Draft] = []  # oldest first

    def add(self, draft: Draft) -> None:
        self._waiting.append(draft)

    def remove(self, draft: Draft) -> None:
        if draft in self._running:
            self._running.remove(draft)
            self._pool.release(draft.table)
        else:
            self._waiting.remove(draft)

    def next_step(self) -> Step:
        step, budget = Step([], []), self._max_tokens
        all_fit = self._make_room()
        for draft in self._running:
            step.pieces.append((draft, max(1, min(draft.missing, budget))))
            budget -= step.pieces[-1][1]
        if all_fit:
            self._admit(step, budget)
        return step

    def finish(self, step: Step) -> None:
        for draft, count in step.pieces:
            self._pool.record(draft.table, draft.tokens, count)

    def _make_room(self) -> bool:
        """If the cache is full, the youngest go back to wait. The oldest always gets to its end."""
        before, served = len(self._running), 0
        while served < len(self._running):
            draft = self._running[served]
            if self._pool.grow(draft.table, len(draft.tokens)):
                served += 1
            else:
                self._waiting.appendleft(self._running.pop())
                self._pool.release(self._waiting[0].table)
        return served == before

    def _admit(self, step: Step, budget: int) -> None:
        under_way = {draft.table.next_key(draft.tokens) for draft in self._running}
        put_off: list[Draft] = []
        while self._waiting and budget > 0 and len(self._running) + len(put_off) < self._max_drafts:
            draft = self._waiting[0]
            draft.table, partial = self._pool.find(draft.tokens)
            key, full_pages = draft.table.next_key(draft.tokens), len(draft.table.pages)
            if key in under_way and draft.missing > 1:  # after this step it will find more
                put_off.append(self._waiting.popleft())
                continue
            if not self._pool.hold(draft.table, len(draft.tokens)):
                break
            if partial is not None:
                step.copies.append((partial, draft.table.pages[full_pages]))
            under_way.add(key)
            self._running.append(self._waiting.popleft())
            step.pieces.append((draft, min(draft.missing, budget)))
            budget -= step.pieces[-1][1]
        self._waiting.extendleft(reversed(put_off))
