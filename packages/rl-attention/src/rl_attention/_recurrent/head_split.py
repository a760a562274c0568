"""Context parallelism for recurrent layers: ranks trade their tokens for whole sequences."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._blocks import upload
from .._checks import check_count
from .._eager import never_compiled
from .._packing import Packing
from .segments import Segments, segments_of


class HeadSplit:
    """From a rank's tokens of all heads to all tokens of its share of the heads, and back.

    Each rank then scans whole sequences, so context parallelism adds no sum and changes no bit.
    The recurrent functions do this themselves. Use it to trade only once for several of them:

        split = HeadSplit(packing, groups)
        x = short_convolution(split.gather(x), weight[split.own], None, split.packing)

    Attributes:
        own: This rank's groups of heads. With more ranks than groups, some have none.
        packing: Of what `gather` gives.
    """

    @never_compiled
    def __init__(self, packing: Packing, groups: int) -> None:
        check_count("groups", groups)
        self._rows = rows_of(packing)
        ranks = len(self._rows.counts)
        edges = [groups * rank // ranks for rank in range(ranks + 1)]
        self._shares = [end - first for first, end in pairwise(edges)]
        self.own = slice(*edges[self._rows.rank : self._rows.rank + 2])
        self.packing = self._rows.whole or packing

    def gather(self, x: Tensor) -> Tensor:
        """From `[tokens, groups, ...]` to `[the whole batch's tokens, own groups, ...]`."""
        if self._rows.whole is None:
            return x
        return _Trade.apply(x, self._gather, self._scatter)

    def scatter(self, x: Tensor) -> Tensor:
        """Undo `gather`."""
        if self._rows.whole is None:
            return x
        return _Trade.apply(x, self._scatter, self._gather)

    def _gather(self, x: Tensor) -> Tensor:
        rows = self._rows
        own = self._shares[rows.rank]
        sent = torch.cat([part.flatten() for part in x.split(self._shares, 1)])
        received = self._all_to_all(sent, *self._sizes(x))
        arrived = received.view(sum(rows.counts), own, *x.shape[2:])
        return torch.empty_like(arrived).index_copy_(0, rows.places(x.device), arrived)

    def _scatter(self, x: Tensor) -> Tensor:
        rows = self._rows
        from_each, to_each = self._sizes(x)
        sent = x.index_select(0, rows.places(x.device)).flatten()
        parts = self._all_to_all(sent, to_each, from_each).split(from_each)
        shapes = [(rows.counts[rows.rank], share, *x.shape[2:]) for share in self._shares]
        return torch.cat([part.view(shape) for part, shape in zip(parts, shapes, strict=True)], 1)

    def _sizes(self, x: Tensor) -> tuple[list[int], list[int]]:
        """The elements that `gather` sends to each rank, and gets from each."""
        counts, rank = self._rows.counts, self._rows.rank
        width = math.prod(x.shape[2:])
        return (
            [counts[rank] * share * width for share in self._shares],
            [count * self._shares[rank] * width for count in counts],
        )

    def _all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self._rows.group is None:
            return x
        out = x.new_empty(sum(received))
        dist.all_to_all_single(out, x, received, sent, self._rows.group)
        return out


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Callable, move_back: Callable) -> Tensor:
        ctx.moves = move_back, move
        return move(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Trade.apply(grad, *ctx.moves), None, None


class PackedRows:
    """What all recurrent layers need of one `Packing`.

    Attributes:
        counts: Each rank's tokens.
        whole: A packing of all of them in order, or `None` if this one is that already.
    """

    def __init__(self, packing: Packing) -> None:
        placement = packing._placement
        self.group = placement.group
        self.rank = placement.rank
        self._forest = forest = placement.forest
        held = [forest.indices_of(runs) for runs in placement.held]
        self.counts = [len(indices) for indices in held]
        self._indices = np.concatenate(held)
        self.whole = None
        if self.group is not None or (np.diff(self._indices) != 1).any():
            self.whole = Packing([0, forest.tokens], subtree_ends=torch.from_numpy(forest.ends))
        self._places: dict[torch.device, Tensor] = {}
        self._segments: dict[torch.device, Segments] = {}

    def places(self, device: torch.device) -> Tensor:
        """Each token's row in the whole batch, one rank after another."""
        if device not in self._places:
            self._places[device] = upload(self._indices, device, np.int64)
        return self._places[device]

    def segments(self, device: torch.device) -> Segments:
        if device not in self._segments:
            self._segments[device] = segments_of(self._forest, device)
        return self._segments[device]


_ROWS: WeakKeyDictionary[Packing, PackedRows] = WeakKeyDictionary()


def rows_of(packing: Packing) -> PackedRows:
    if packing not in _ROWS:
        _ROWS[packing] = PackedRows(packing)
    return _ROWS[packing]
