"""Cutting spans into the rectangles that one SDPA call computes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._plan import Plan, Run, Span

# No tile that needs a mask has more queries than this, so masks stay linear in the tokens.
MAX_MASKED_ROWS = 256


class TileShape(NamedTuple):
    """All that a tile's mask depends on."""

    queries: int
    keys: int
    shift: int  # the first key's position minus the first query's

    def hides_earlier(self, plan: Plan) -> bool:
        return self.shift - (self.queries - 1) < -plan.before

    def hides_later(self, plan: Plan) -> bool:
        return self.shift + self.keys - 1 > plan.after

    def is_open(self, plan: Plan) -> bool:
        return not (self.hides_earlier(plan) or self.hides_later(plan))

    def is_triangle(self, plan: Plan) -> bool:
        """Whether SDPA's own `is_causal` describes the mask."""
        return self.shift == plan.after == 0 and not self.hides_earlier(plan)


def shape_of(tile: Span) -> TileShape:
    return TileShape(tile.queries.length, tile.keys.length, tile.keys.start - tile.queries.start)


def trim(queries: Run, keys: Run, plan: Plan) -> Span:
    """Drop the keys that no query sees, and the queries that see no key."""
    keys = keys.clip(queries.start - plan.before, queries.stop + plan.after)
    return Span(queries.clip(keys.start - plan.after, keys.stop + plan.before), keys)


def cut(span: Span, plan: Plan, *, even_if_open: bool = False) -> Iterator[Span]:
    """Split a span into bands of queries, each with only the keys that it sees.

    Given a mask, SDPA computes the hidden scores too. Narrow bands skip most of them, at the price
    of more calls.
    """
    queries, keys = span = trim(*span, plan)
    if not queries.length or not keys.length:
        return
    if shape_of(span).is_open(plan) and not even_if_open:
        yield span
        return
    seen = min(keys.length, plan.before + plan.after + 1)
    rows = 64 if seen <= 384 else 128 if seen <= 2048 else MAX_MASKED_ROWS
    for start in range(queries.start, queries.stop, rows):
        yield trim(queries.clip(start, start + rows), keys, plan)


class Masks:
    """The additive masks of many tiles, as views of one band."""

    def __init__(
        self, shapes: Sequence[TileShape], plan: Plan, dtype: torch.dtype, device: torch.device
    ) -> None:
        # Not the plan itself, which keeps this object: a cycle would hold the band's memory.
        self._plan = Plan((), plan.before, plan.after)
        masked = [s for s in shapes if not s.is_open(plan) and not s.is_triangle(plan)]
        self._first = min((shape.shift for shape in masked), default=0)
        width = max((shape.shift + shape.keys for shape in masked), default=0) - self._first
        visible = torch.ones(MAX_MASKED_ROWS, width, dtype=torch.bool, device=device)
        visible.tril_(min(plan.after - self._first, width))
        visible.triu_(max(-plan.before - self._first, -MAX_MASKED_ROWS))
        self._band = torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)

    def of(self, shape: TileShape) -> tuple[bool, Tensor | None]:
        """SDPA's `is_causal` and `attn_mask` for a tile."""
        if shape.is_open(self._plan):
            return False, None
        if shape.is_triangle(self._plan):
            return True, None
        column = shape.shift - self._first
        return False, self._band[: shape.queries, column : column + shape.keys]
