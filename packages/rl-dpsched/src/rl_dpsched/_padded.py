"""One step for a trainer that pads each micro-batch to its longest sample.

With the samples sorted longest first, the best micro-batches are runs of neighbours, and a run
costs its size times its first sample's cost. What is left to choose is where the runs end.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from rl_dpsched._checks import round_up
from rl_dpsched._layout import Layout
from rl_dpsched._placement import Ranks, place, require_samples, sizes_and_cap


def place_padded(
    samples: Sequence[int],
    lengths: Sequence[int],
    costs: Sequence[float],
    layout: Layout,
    *,
    allow_empty: bool,
) -> Ranks:
    """Each rank's micro-batches, as few as the limit allows, costliest first."""
    order = sorted(samples, key=lambda sample: -lengths[sample])
    sizes, cap = sizes_and_cap([lengths[i] for i in order], layout)
    runs = _Runs(np.array([costs[i] for i in order]), cap // sizes)
    # Ranks must run equally many micro-batches, or their collectives would not match.
    count = round_up(len(runs.greedy(runs.room)) - 1, layout.dp * layout.micro_batch_group)
    if not allow_empty:
        require_samples(len(order), count // layout.dp, layout.dp)

    found = []
    one_each = replace(layout, max_tokens_per_gpu=None, micro_batch_size=1)
    # Runs of like cost are easiest to balance, and runs with no such limit pad the least.
    for room in (runs.level_room(count), runs.room):
        spans = list(pairwise(runs.settle(runs.split(runs.greedy(room), count), room)))
        loads = [(stop - start) * costs[order[start]] for start, stop in spans]
        # Each run is now one item of a known cost, which the packed planner can deal out.
        dealt = place(range(len(spans)), [1] * len(spans), loads, one_each, allow_empty=True)
        by_rank = [[run for batch in rank for run in batch] for rank in dealt]
        found.append(
            (max(math.fsum(loads[run] for run in rank) for rank in by_rank), by_rank, spans, loads)
        )
    _, by_rank, spans, loads = min(found)
    # Under FSDP the ranks meet in every micro-batch, so all run theirs in the same order of cost.
    return [
        [sorted(order[slice(*spans[run])]) for run in sorted(rank, key=lambda run: -loads[run])]
        + [[] for _ in range(count // layout.dp - len(rank))]
        for rank in by_rank
    ]


def costs_at_longest(
    steps: Sequence[Ranks], lengths: Sequence[int], costs: Sequence[float]
) -> list[float]:
    """Each sample's cost once it is padded to the longest of its micro-batch."""
    padded = list(costs)
    for batch in filter(None, (batch for step in steps for rank in step for batch in rank)):
        longest = max(batch, key=lengths.__getitem__)
        for sample in batch:
            padded[sample] = costs[longest]
    return padded


class _Runs:
    """Chooses the runs' boundaries. A run that starts at sample `i` holds at most `room[i]`."""

    def __init__(self, costs: np.ndarray, room: np.ndarray) -> None:
        self.costs = costs
        self.room = room

    def greedy(self, room: np.ndarray) -> list[int]:
        """The fewest runs."""
        edges = [0]
        while edges[-1] < len(room):
            edges.append(min(len(room), edges[-1] + room.item(edges[-1])))
        return edges

    def level_room(self, count: int) -> np.ndarray:
        """The room under the lowest limit on a run's cost that still allows `count` runs."""
        best = self.room
        low = 0.0
        high = float((self.costs * self.room).max())
        for _ in range(20):
            limit = (low + high) / 2
            with np.errstate(all="ignore"):  # A sample may cost nothing.
                room = np.fmin(self.room, limit / self.costs).astype(np.int64).clip(min=1)
            # Room never shrinks along the samples, so every part of a run that fits does too.
            room = np.minimum.accumulate(room[::-1])[::-1]
            if len(self.greedy(room)) - 1 <= count:
                best, high = room, limit
            else:
                low = limit
        return best

    def split(self, edges: list[int], count: int) -> list[int]:
        """Make up to `count` runs, each time by the cut that saves the most padding."""

        def best_cut(start: int, stop: int) -> tuple[float, int, int, int, int]:
            at = self._cheapest(start, stop, start + 1, stop - 1)
            saving = (stop - at) * (self.costs[start] - self.costs[at])
            return -saving, start - stop, start, at, stop

        edges = edges.copy()
        heap = sorted(best_cut(*run) for run in pairwise(edges) if run[1] - run[0] > 1)
        while heap and len(edges) <= count:
            start, at, stop = heapq.heappop(heap)[2:]
            edges.append(at)
            for run in ((start, at), (at, stop)):
                if run[1] - run[0] > 1:
                    heapq.heappush(heap, best_cut(*run))
        return sorted(edges)

    def settle(self, edges: list[int], room: np.ndarray) -> list[int]:
        """Move each boundary to where its two runs cost the least."""
        reach = np.arange(len(room)) + room
        inner = range(1, len(edges) - 1)
        # A boundary's best place depends on its neighbours, so sweep once in each direction.
        for index in [*reversed(inner), *inner]:
            start, at, stop = edges[index - 1 : index + 2]
            first = max(start + 1, int(reach.searchsorted(stop)))
            last = min(stop - 1, reach.item(start))
            edges[index] = self._cheapest(start, stop, first, last) if first < last else at
        return edges

    def _cheapest(self, start: int, stop: int, first: int, last: int) -> int:
        """The best place from `first` to `last` to cut a run; of equals, the most central."""
        at = np.arange(first, last + 1)
        savings = (stop - at) * (self.costs[start] - self.costs[at])
        best = at[savings == savings.max()]
        return int(best[np.abs(2 * best - start - stop).argmin()])
