"""Two ways to cut a tree that is too large. Neither always wins, and the best cut is NP-hard.

Both take the tree's leaves in depth-first order: each one's length, and the tokens that it shares
with the one before. They return the leaves of each part, rising.
"""

from collections import deque
from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from rl_dpsched._greedy import first_fit_decreasing, total

Branch = tuple[int, Sequence[int]]  # Its distinct tokens, and its leaves.


def cheapest_runs(lengths: np.ndarray, shared: np.ndarray, limit: int) -> list[list[int]]:
    """The runs of neighbouring leaves that fit and repeat the fewest tokens."""
    # A shortest path over the places to cut, where a cut costs the prefix that it repeats. The
    # best start for each end is the least in a sliding window, which the deque finds in one pass.
    ends = np.cumsum(lengths - shared)
    # The run from leaf i to leaf j has ends[j] - (ends[i] - lengths[i]) tokens.
    fitting = np.searchsorted(ends - lengths, ends - limit)
    # A chain of leaves that each contain the last is no larger than its longest, so it always fits.
    branches = np.concatenate([[True], shared[1:] < lengths[:-1]])
    chains = np.maximum.accumulate(np.arange(len(lengths)) * branches)
    repeated = 0
    starts = []
    options: deque[tuple[int, int]] = deque()  # Tokens repeated if a run starts here, rising.
    earliest = np.minimum(fitting, chains).tolist()
    for leaf, (common, first) in enumerate(zip(shared.tolist(), earliest, strict=True)):
        while options and options[-1][0] >= repeated + common:
            options.pop()
        options.append((repeated + common, leaf))
        while options[0][1] < first:
            options.popleft()
        repeated, start = options[0]
        starts.append(start)
    cuts = [len(starts)]
    while cuts[-1]:
        cuts.append(starts[cuts[-1] - 1])
    return [list(range(*run)) for run in pairwise(cuts[::-1])]


def packed_branches(lengths: np.ndarray, shared: np.ndarray, limit: int) -> list[list[int]]:
    """From the leaves up, pack each fork's branches into as few parts as fit."""
    totals = np.cumsum(lengths - shared)
    ends, begins = totals.tolist(), (totals - lengths).tolist()
    # Each open fork's depth and first leaf, and where its branches start in `parts`.
    forks = [(0, 0, 0)]
    parts: list[Branch] = []
    for leaf, common in enumerate([*shared[1:].tolist(), 0]):
        first, start = leaf, len(parts)
        parts.append((ends[leaf] - begins[leaf], (leaf,)))
        # The next leaf leaves these forks, so all their branches are known and can be packed.
        while forks[-1][0] > common:
            depth, first, start = forks.pop()
            if (size := ends[leaf] - begins[first]) <= limit:
                parts[start:] = [(size, range(first, leaf + 1))]
            else:
                parts[start:] = _pack(parts[start:], depth, limit)
        if forks[-1][0] < common:
            forks.append((common, first, start))
    return sorted(sorted(leaves) for _, leaves in parts)


def _pack(parts: list[Branch], depth: int, limit: int) -> list[Branch]:
    # The branches of a fork share its prefix, so only what lies below it competes for room.
    own = [size - depth for size, _ in parts]
    room = max(1, limit - depth)
    bins = first_fit_decreasing(range(len(own)), [min(size, room) for size in own], room)
    return [(depth + total(some, own), [*chain(*(parts[i][1] for i in some))]) for some in bins]
