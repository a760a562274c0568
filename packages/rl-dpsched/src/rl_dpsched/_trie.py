"""The shape of prefix trees, without their tokens.

Samples are numbered in dictionary order, which visits the trees depth first. Two of them share as
much as the least that neighbours between them share. So any rising list of these *leaves* is a
forest, in which each leaf adds the tokens that it does not share with the one before.
"""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from rl_dpsched._cost import Cost, sample_costs
from rl_dpsched._cuts import cheapest_runs, packed_branches

Leaves = list[int]


class Trie:
    """Each leaf's sample index and length, and the tokens that it shares with the leaf before."""

    def __init__(self, samples: np.ndarray, lengths: np.ndarray, shared: np.ndarray) -> None:
        self.samples = samples
        self.lengths = lengths
        self.leaves = np.argsort(samples)
        self.shares = bool(shared.any())
        # _least[k, i] is the least of shared[i : i + 2**k].
        self._least = np.tile(shared.astype(np.int32), (max(1, len(shared).bit_length()), 1))
        for level in range(1, len(self._least)):
            below = self._least[level - 1]
            half = 1 << (level - 1)
            self._least[level, :-half] = np.minimum(below[:-half], below[half:])

    def shared(self, forests: Sequence[Leaves]) -> tuple[np.ndarray, np.ndarray]:
        """These forests' leaves end to end, and what each shares with the last of its forest."""
        leaves = np.fromiter(chain.from_iterable(forests), np.int64)
        follows = np.ones(len(leaves) + 1, bool)
        follows[_edges(forests)] = False
        (later,) = follows.nonzero()
        # Two spans of a power of two cover the leaves between, so each pair takes two look-ups.
        start, stop = leaves[later - 1] + 1, leaves[later] + 1
        level = np.frexp(stop - start)[1] - 1
        shared = np.zeros(len(leaves), np.int64)
        shared[later] = np.minimum(
            self._least[level, start], self._least[level, stop - (1 << level)]
        )
        return leaves, shared

    def costs(self, forests: Sequence[Leaves], cost: Cost | None) -> np.ndarray:
        """What each forest costs; without `cost`, its distinct tokens."""
        leaves, shared = self.shared(forests)
        added = added_costs(self.lengths[leaves], shared, cost)
        owners = np.repeat(np.arange(len(forests)), np.diff(_edges(forests)))
        return np.bincount(owners, added, len(forests))

    def cut(self, forest: Leaves, limit: int | None) -> list[Leaves]:
        """The forest's trees, with those over `limit` tokens cut into smaller ones."""
        leaves, shared = self.shared([forest])
        lengths = self.lengths[leaves]
        roots = [*np.flatnonzero(shared == 0).tolist(), len(forest)]
        rows = np.concatenate([[0], np.cumsum(lengths - shared)])[roots].tolist()
        trees = []
        for (start, stop), (first, last) in zip(pairwise(roots), pairwise(rows), strict=True):
            tree = forest[start:stop]
            if limit is None or last - first <= limit or len(tree) == 1:
                trees.append(tree)
            else:
                shape = lengths[start:stop], shared[start:stop], limit
                ways = [
                    [[tree[leaf] for leaf in part] for part in way(*shape)]
                    for way in (cheapest_runs, packed_branches)
                ]
                trees += min(ways, key=lambda parts: self.costs(parts, None).sum())
        return trees


def added_costs(lengths: np.ndarray, shared: np.ndarray, cost: Cost | None) -> np.ndarray:
    """What each sample costs once its first `shared` tokens are computed."""
    if cost is None:
        return (lengths - shared).astype(np.float64)
    # A cost is a function of the length, so the tokens after a prefix cost the difference.
    distinct, index = np.unique(np.concatenate([[0], lengths, shared]), return_inverse=True)
    costs = np.array([0.0, *sample_costs(cost, distinct[1:].tolist())])[index[1:]]
    return (costs[: len(lengths)] - costs[len(lengths) :]).clip(min=0)


def _edges(forests: Sequence[Leaves]) -> np.ndarray:
    return np.cumsum([0, *map(len, forests)])
