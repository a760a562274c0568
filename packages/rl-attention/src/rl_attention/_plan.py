"""What a back end is asked to compute: which queries meet which keys."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

# Farther than any position, yet safe to add to one in 32 bits.
UNBOUNDED = 2**30

T = TypeVar("T")


class Run(NamedTuple):
    """Positions `[start, stop)` of one sample, stored in consecutive rows from `row` on."""

    sample: int
    start: int
    stop: int
    row: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.length)

    def clip(self, start: int, stop: int) -> "Run":
        """The part of this run inside `[start, stop)`, which may be empty."""
        start = max(start, self.start)
        return Run(
            self.sample, start, max(start, min(stop, self.stop)), self.row + start - self.start
        )


class Span(NamedTuple):
    """A run of queries and the run of keys that it attends to."""

    queries: Run
    keys: Run


@dataclass(frozen=True, eq=False)
class Plan:
    """The work of one call. The query at position `p` sees keys `p - before` to `p + after`.

    Every row of `q` is in exactly one span, in row order, and no span is empty. Every row of `k` is
    in at least one.
    """

    spans: tuple[Span, ...]
    before: int
    after: int
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def memo(self, key: Hashable, build: Callable[[], T]) -> T:
        """Keep what a back end derives from this plan, for the layers that follow."""
        if key not in self._memo:
            # A scoring pass may come first, and autograd refuses inference tensors.
            with torch.inference_mode(False):
                self._memo[key] = build()
        return self._memo[key]
