"""One step's trees onto ranks and into micro-batches.

A cut makes a prefix count twice, and finer pieces balance better. So several ways to cut are tried,
the coarsest first, and the one whose busiest rank has the least real work wins.
"""

import functools
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np

from rl_dpsched._cost import Cost, sample_costs
from rl_dpsched._layout import Layout
from rl_dpsched._placement import Ranks, place, sizes_and_cap
from rl_dpsched._trie import Leaves, Trie, added_costs

# The search ends when no finer cut could lighten the busiest rank by more than this.
_CLOSE_ENOUGH = 1.005


class TreeSearch:
    """Places the samples of a `Trie`, a step at a time."""

    def __init__(
        self, trie: Trie, layout: Layout, cost: Cost | None, *, allow_empty: bool, tolerance: float
    ) -> None:
        self.trie = trie
        self.layout = layout
        self.allow_empty = allow_empty
        self.tolerance = tolerance
        # Each way of cutting asks for the same lengths again, and the function may be slow.
        self.cost = None if cost is None else functools.lru_cache(None)(lambda n: cost(n))
        self.cap = layout.token_cap and sizes_and_cap([], layout)[1] * layout.sample_multiple

    def place(self, samples: Sequence[int]) -> Ranks:
        """Each rank's micro-batches of `samples`, each in depth-first order."""
        leaves = np.sort(self.trie.leaves[samples]).tolist()
        trie = self.trie
        dp = self.layout.dp
        heaviest = max(sample_costs(self.cost, trie.lengths[leaves].tolist()))
        best: Ranks = []
        peak = math.inf

        def consider(ranks: Ranks) -> None:
            nonlocal best, peak
            if self.allow_empty or all(map(self._fill, ranks)):
                # Measured afresh, since the pieces of a tree share again in one micro-batch.
                costs = trie.costs([*chain(*ranks)], self.cost).reshape(dp, -1)
                if (busiest := max(map(math.fsum, costs))) < peak:
                    best, peak = ranks, busiest

        def promising(trees: list[Leaves]) -> bool:
            # Cuts only add work, so if even perfect balance would not win, no finer cut will.
            mean = math.fsum(trie.costs(trees, self.cost)) / dp
            return max(mean, heaviest) * _CLOSE_ENOUGH < peak

        trees = trie.cut(leaves, self.cap)
        consider(self._deal(trees, self.layout))
        if promising(trees):
            consider(self._in_runs(trees))
        limit = int(trie.costs(trees, None).max())
        # Pieces must be smaller than the largest tree, and than a rank's share, to balance better.
        limit = min(min(limit, self.cap or limit) // 2, int(trie.costs([leaves], None)[0]) // dp)
        for halvings in range(4):
            if not promising(trees):
                break
            coarser = trees
            trees = trie.cut(leaves, limit >> halvings)
            if trees != coarser and promising(trees):
                consider(self._deal(trees, self.layout))
        # Single samples are the last resort, and the only one that can raise for too few samples.
        if promising(singles := [[leaf] for leaf in leaves]):
            consider(self._deal(singles, self.layout, self.allow_empty))
        return [[trie.samples[batch].tolist() for batch in rank] for rank in best]

    def shared_and_costs(self, steps: Sequence[Ranks]) -> tuple[list[int], list[float]]:
        """What each sample shares with the one before it in its micro-batch, and what it adds."""
        trie = self.trie
        batches = [trie.leaves[batch].tolist() for step in steps for batch in chain(*step)]
        leaves, common = trie.shared(batches)
        shared = np.zeros_like(trie.lengths)
        shared[trie.samples[leaves]] = common
        return shared.tolist(), added_costs(trie.lengths[trie.leaves], shared, self.cost).tolist()

    def _deal(self, trees: list[Leaves], layout: Layout, allow_empty: bool = True) -> Ranks:
        """Place whole trees as if they were samples. Those that meet in a micro-batch merge."""
        sizes = self.trie.costs(trees, None).astype(np.int64).tolist()
        costs = self.trie.costs(trees, self.cost).tolist()
        items = range(len(trees))
        ranks = place(
            items, sizes, costs, layout, allow_empty=allow_empty, tolerance=self.tolerance
        )
        return [[sorted(chain(*(trees[i] for i in batch))) for batch in rank] for rank in ranks]

    def _in_runs(self, trees: list[Leaves]) -> Ranks:
        """Give each rank one run of the depth-first order, for at most `dp - 1` more cuts."""
        trie = self.trie
        dp = self.layout.dp
        leaves, shared = trie.shared(trees)
        lengths = trie.lengths[leaves]
        ends = added_costs(lengths, shared, self.cost).cumsum()
        # The run from leaf i to leaf j costs ends[j] - begins[i].
        begins = (ends - sample_costs(self.cost, lengths.tolist())).tolist()
        edges = _even_runs(begins, ends.tolist(), dp)
        alone = replace(self.layout, dp=1)
        runs = [sorted(leaves[start:stop].tolist()) for start, stop in pairwise(edges)]
        ranks = [self._deal(trie.cut(run, self.cap), alone)[0] if run else [] for run in runs]
        count = max(map(len, ranks))
        return [rank + [[] for _ in range(count - len(rank))] for rank in ranks]

    def _fill(self, rank: list[Leaves]) -> bool:
        """Split micro-batches where they share least until none is empty, if that can be done."""
        for empty in [index for index, batch in enumerate(rank) if not batch]:
            links = [
                (common, abs(len(batch) - 2 * at), index, at)
                for index, batch in enumerate(rank)
                for at, common in enumerate(self.trie.shared([batch])[1].tolist())
                if at
            ]
            if not links:
                return False
            *_, index, at = min(links)
            rank[index], rank[empty] = rank[index][:at], rank[index][at:]
        return True


def _even_runs(begins: list[float], ends: list[float], count: int) -> list[int]:
    """The boundaries of `count` runs, of which the costliest is as cheap as it can be."""

    def runs(limit: float) -> list[int]:
        edges = [0]
        for _ in range(count):
            start = edges[-1]
            done = start == len(ends)
            edges.append(start if done else bisect_right(ends, begins[start] + limit, start))
        return edges

    # A fixed number of halvings, so that every process ends on the same limit.
    low, high = 0.0, 2 * (ends[-1] - min(begins))
    for _ in range(32):
        middle = (low + high) / 2
        low, high = (low, middle) if runs(middle)[-1] == len(ends) else (middle, high)
    return runs(high)
