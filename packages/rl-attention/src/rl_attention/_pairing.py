"""The queries and keys that are on one rank, and the tables that pair them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._blocks import QueryBlocks, cut_evenly, make_blocks, upload
from ._forest import PAGE, Forest
from ._plan import UNBOUNDED, Plan, Run, Span


class KeyBlocks(NamedTuple):
    """For a kernel that owns a block of keys and steps through the queries that may see them."""

    keys: Tensor  # for each block: its first index, count, row, first step, last step + 1, tree end
    steps: Tensor  # each step's first index
    tokens: Tensor  # [3, whole batch]: the row in q or -1, the depth and the subtree's end


class Pairing:
    """Builds the tables that tell a kernel which keys each of this rank's queries sees.

    `queries` and `keys` say which rows of `q` and of `k` hold which tokens of `forest`.
    Tables are built when a kernel first asks for them, and kept for the layers that follow.
    """

    def __init__(
        self,
        forest: Forest,
        queries: Sequence[Run],
        keys: Sequence[Run],
        before: int,
        after: int,
        device: torch.device,
    ) -> None:
        self.forest = forest
        self.before = before
        self.after = after
        self._queries = queries
        self._keys = keys
        self._device = device
        self._blocks: dict[int, QueryBlocks] = {}
        self._key_blocks: dict[tuple[int, int], KeyBlocks] = {}

    @classmethod
    def of(cls, plan: Plan, device: torch.device) -> "Pairing":
        queries, keys = zip(*plan.spans, strict=True)
        lengths = [0] * (max(run.sample for run in keys) + 1)
        for run in keys:
            lengths[run.sample] = max(lengths[run.sample], run.stop)
        return cls(Forest(lengths), queries, keys, plan.before, plan.after, device)

    @cached_property
    def plan(self) -> Plan:
        """For plain samples, where each run of queries has one run of keys."""
        return Plan(tuple(map(Span, self._queries, self._keys)), self.before, self.after)

    def blocks(self, size: int) -> QueryBlocks:
        if size not in self._blocks:
            forest = self.forest
            rows = self.forest.rows_of(self._queries)
            first, count = _cut(rows, forest.branch_starts, size)
            branch = np.searchsorted(forest.branch_stops, first, "right")
            length = forest.depths[forest.branch_stops[branch] - 1] + 1
            # Blocks of one tree add to the same keys' gradients, so they must take turns.
            follows = np.diff(forest.root_of(first), prepend=-1) == 0
            self._blocks[size] = make_blocks(
                [rows[first], count, forest.depths[first], forest.paths[branch], length, follows],
                upload(forest.table, self._device),
                PAGE,
                upload(forest.rows_of(self._keys)[forest.pages], self._device),
                self.before,
                self.after,
            )
        return self._blocks[size]

    def key_blocks(self, size: int, step: int) -> KeyBlocks:
        """Steps start at multiples of `step` from their tree's root, on every rank alike."""
        if (size, step) not in self._key_blocks:
            self._key_blocks[size, step] = self._list_key_blocks(size, step)
        return self._key_blocks[size, step]

    def _list_key_blocks(self, size: int, step: int) -> KeyBlocks:
        forest = self.forest
        query_rows = forest.rows_of(self._queries)
        rows = forest.rows_of(self._keys)
        held = np.flatnonzero(query_rows >= 0)
        steps = np.unique(held - (held - forest.root_of(held)) % step)
        first, count = _cut(rows, forest.roots, size)
        root = forest.root_of(first)
        start = np.maximum(root, first - self.after)
        edges = np.stack([first, first + count], 1).ravel()
        # No query past the end of a block's last subtree can see its keys.
        stop = np.maximum.reduceat(np.append(forest.ends, 0), edges)[::2]
        if forest.is_plain:
            stop = np.minimum(stop, first + count + self.before)
        reach = list(np.searchsorted(steps, [start - (start - root) % step, stop]))
        if not forest.is_plain and self.before < UNBOUNDED and len(steps):
            # A tree's deep stretches lie between the queries that see a key through a window.
            nearest = np.minimum.reduceat(forest.depths[held], np.searchsorted(held, steps))
            deepest = np.maximum.reduceat(np.append(forest.depths, 0), edges)[::2] + self.before
            seeing = [
                steps[low:high][nearest[low:high] <= limit]
                for low, high, limit in zip(*reach, deepest, strict=True)
            ]
            bounds = np.cumsum([0, *map(len, seeing)])
            steps = np.concatenate([steps[:0], *seeing])
            reach = [bounds[:-1], bounds[1:]]
        keys = np.stack([first, count, rows[first], *reach, forest.ends[root]], 1)
        tables = keys, steps, [query_rows, forest.depths, forest.ends]
        return KeyBlocks(*(upload(x, self._device) for x in tables))


def _cut(rows: np.ndarray, edges: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """The first index and the count of each block: consecutive rows that cross none of `edges`."""
    # Row 0 after an absent token, -1, would otherwise look consecutive.
    is_edge = (np.diff(rows, prepend=-2) != 1) | (rows == 0)
    is_edge[edges] = True
    starts = np.flatnonzero(is_edge & (rows >= 0))
    stops = np.append(np.flatnonzero(is_edge), len(rows))
    counts = stops[np.searchsorted(stops, starts, "right")] - starts
    return cut_evenly(starts, counts, size)[1:]
