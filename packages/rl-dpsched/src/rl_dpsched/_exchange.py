"""Local search: lighten the heaviest group by trading sets of items with lighter groups.

A group is a list of bins, such as a rank and its micro-batches. A trade swaps a subset of one bin
for a subset of a bin in another group, and never overfills a bin or raises the heaviest load.
All arithmetic is on integers, and the work is counted in trades tried, so results repeat exactly.
"""

import random
from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, combinations, islice
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rl_dpsched._greedy import Bin, total

Ints = NDArray[np.int64]
T = TypeVar("T")

# Subsets that a group offers. A cap means comparing every pair, so there are fewer under one.
_OFFERS = 512
_CAPPED_OFFERS = 192
_BINS_OFFERED = 8
_ITEMS_OFFERED = 40


@lru_cache(maxsize=512)
def _subsets(count: int, limit: int) -> Ints:
    """Up to `limit` subsets of `count` items, heaviest first, as rows of zeros and ones."""
    items = range(count)
    # Runs of the lightest items let one long sample be traded for many short ones.
    runs = (tuple(items[start:]) for start in range(count))
    smallest = chain.from_iterable(combinations(items, size) for size in range(2, count + 1))
    ordered = chain([(), tuple(items)], combinations(items, 1), runs, islice(smallest, limit))
    subsets = list(dict.fromkeys(ordered))[:limit]
    table = np.zeros((len(subsets), count), dtype=np.int64)
    rows = np.repeat(np.arange(len(subsets)), list(map(len, subsets)))
    table[rows, np.fromiter(chain.from_iterable(subsets), np.int64)] = 1
    return table


class _Offers(NamedTuple):
    """The subsets that a group could give away, one an entry in the arrays."""

    cost: Ints
    size: Ints
    room: Ints  # The size that would fit in the subset's place.
    members: Ints
    sources: list[tuple[Bin, Bin, Ints]]  # A bin, its items on offer and their subsets.
    is_sample: bool  # Whether some bins or items were left out, at random.

    def subset(self, index: int) -> tuple[Bin, Bin]:
        """An offer's bin and items."""
        for source, items, table in self.sources:
            if index < len(table):
                chosen = table[index].tolist()
                return source, [item for item, taken in zip(items, chosen, strict=True) if taken]
            index -= len(table)
        raise IndexError(index)


class Exchange:
    """Evens out the loads of `groups` in place. No group falls under `least_items` items."""

    def __init__(
        self,
        groups: list[list[Bin]],
        costs: Sequence[int],
        sizes: Sequence[int],
        cap: int | None = None,
        least_items: int = 0,
    ) -> None:
        self.groups = groups
        self.costs = costs
        self.sizes = sizes
        self.cap = cap
        self.least_items = least_items
        self.loads = [total(chain.from_iterable(group), costs) for group in groups]
        # Kept sorted through every trade, since each try wants the heaviest and the lightest.
        self.order = sorted((load, group) for group, load in enumerate(self.loads))
        self.tried = 0
        self._offers: dict[int, _Offers] = {}
        # Only random() is used: Python keeps its sequence the same from release to release.
        self._random = random.Random(0).random

    @property
    def peak(self) -> int:
        return self.order[-1][0]

    def lower_peak(self, goal: int, work: int, patience: int) -> None:
        """Trade until the peak is at most `goal`, or `patience` tries in a row do not help."""
        while self.peak > goal and self.tried < work and len(self.groups) > 1:
            if not self._relieve(self.order[-1][1], min(work, self.tried + patience)):
                return

    def level(self, goal: int, work: int, partners: int) -> None:
        """Lighten every group over `goal`, setting aside those that no light partner helps."""
        while len(self.order) > 1 and self.peak > goal and self.tried < work:
            heavy = self.order[-1][1]
            lightest = self.order[: min(partners, len(self.order) - 1)]
            alone = sum(map(len, self.groups[heavy])) == 1
            if alone or not any(self._even(heavy, light) for _, light in lightest):
                self.order.pop()

    def _relieve(self, heavy: int, work: int) -> bool:
        """Lighten the heaviest group, if that can be done before `work` tries in all."""
        others = len(self.order) - 1
        peak = self.peak
        for position in range(others):
            if self.tried >= work:
                return False
            if self._even(heavy, self.order[position][1]):
                return True
        # No partner helps as it stands, so stir the groups and look again at those that changed.
        while self.tried < work:
            first = self.order[self._below(others + 1)][1]
            second = self.order[self._below(others + 1)][1]
            if first == second:
                continue
            # A large group offers only a sample of its subsets, so let it draw another.
            if heavy in self._offers and self._offers[heavy].is_sample:
                del self._offers[heavy]
            if not self._stir(first, second):
                continue
            if self.peak < peak:
                return True
            heavy = self.order[-1][1]
            if any(self._even(heavy, group) for group in (first, second) if group != heavy):
                return True
        return False

    def _even(self, heavy: int, light: int) -> bool:
        """Make the trade that leaves two groups closest, if one lightens the heavier."""
        self.tried += 1
        gap = self.loads[heavy] - self.loads[light]
        # Costs are integers, so no trade can narrow a gap of 1.
        if gap < 2:
            return False
        give, take = self._offers_of(heavy), self._offers_of(light)
        if self.cap is None and not self.least_items:
            # Every trade is allowed, so the best moves half the gap. Bisection finds the two
            # candidates for each offer, with no table of all pairs.
            ranked = np.argsort(take.cost, kind="stable")
            above = np.searchsorted(take.cost[ranked], give.cost - gap // 2)
            given = np.concatenate([np.arange(len(above))] * 2)
            taken = ranked.take(np.concatenate([above - 1, above]), mode="clip")
        else:
            given, taken = self._trades(heavy, light, 1, gap - 1)
            if not len(given):
                return False
        new_gaps = np.abs(gap - 2 * (give.cost[given] - take.cost[taken]))
        best = new_gaps.argmin()
        if new_gaps[best] >= gap:
            return False
        self._trade(heavy, light, int(given[best]), int(taken[best]))
        return True

    def _stir(self, first: int, second: int) -> bool:
        """Make a random trade that keeps both groups within the peak."""
        self.tried += 1
        least, most = self.loads[first] - self.peak, self.peak - self.loads[second]
        given, taken = self._trades(first, second, least, most)
        # A trade of equal costs changes no load, and so opens no new trade.
        useful = np.flatnonzero(self._offers[first].cost[given] != self._offers[second].cost[taken])
        if not len(useful):
            return False
        choice = useful[self._below(len(useful))]
        self._trade(first, second, int(given[choice]), int(taken[choice]))
        return True

    def _trades(self, first: int, second: int, least: int, most: int) -> tuple[Ints, Ints]:
        """The allowed pairs of offers that move a cost of `least` to `most` to `second`."""
        give, take = self._offers_of(first), self._offers_of(second)
        allowed = (give.cost - least)[:, None] >= take.cost
        allowed &= (give.cost - most)[:, None] <= take.cost
        # Most tries find no pair at all, and need no look at the sizes.
        if self.cap is not None and allowed.any():
            allowed &= give.size[:, None] <= take.room
            allowed &= give.room[:, None] >= take.size
        given, taken = np.divmod(allowed.ravel().nonzero()[0], len(take.cost))
        if self.least_items:
            moved = give.members[given] - take.members[taken]
            kept = (moved <= self._spare_items(first)) & (-moved <= self._spare_items(second))
            return given[kept], taken[kept]
        return given, taken

    def _spare_items(self, group: int) -> int:
        return sum(map(len, self.groups[group])) - self.least_items

    def _trade(self, first: int, second: int, given: int, taken: int) -> None:
        # Both groups change, so their offers are dropped here and built again when asked for.
        first_offer = self._offers.pop(first).subset(given)
        second_offer = self._offers.pop(second).subset(taken)
        for group, (source, leaving), (_, arriving) in (
            (first, first_offer, second_offer),
            (second, second_offer, first_offer),
        ):
            for item in leaving:
                source.remove(item)
            source.extend(arriving)
            del self.order[bisect_left(self.order, (self.loads[group], group))]
            self.loads[group] += total(arriving, self.costs) - total(leaving, self.costs)
            insort(self.order, (self.loads[group], group))

    def _offers_of(self, group: int) -> _Offers:
        if group in self._offers:
            return self._offers[group]
        costs = self.costs
        sizes = self.sizes
        cap = self.cap or 0
        bins = self.groups[group]
        if len(bins) > _BINS_OFFERED:
            # The emptiest bin is where a trade is most likely to fit.
            emptiest, *others = sorted(bins, key=lambda items: total(items, sizes))
            bins = [emptiest, *self._spread(others, _BINS_OFFERED - 1)]
        limit = (_CAPPED_OFFERS if cap else _OFFERS) // len(bins)
        sources = []
        blocks = []
        for source in bins:
            source.sort(key=costs.__getitem__, reverse=True)
            items = self._spread(source, min(_ITEMS_OFFERED, limit - 2))
            table = _subsets(len(items), limit)
            values = [(costs[item], sizes[item], sizes[item], 1) for item in items]
            # One product sums cost, size, room and members over every subset.
            block = table.dot(np.array(values, dtype=np.int64).reshape(-1, 4))
            if cap:
                block[:, 2] += cap - total(source, sizes)
            sources.append((source, items, table))
            blocks.append(block)
        cost, size, room, members = np.concatenate(blocks).T.copy()
        is_sample = len(bins) < len(self.groups[group]) or any(
            len(items) < len(source) for source, items, _ in sources
        )
        self._offers[group] = _Offers(cost, size, room, members, sources, is_sample)
        return self._offers[group]

    def _spread(self, values: list[T], count: int) -> list[T]:
        """At most `count` of the values, evenly spaced from a random start."""
        if len(values) <= count:
            return values.copy()
        start = self._below(len(values))
        return [values[(start + i * len(values)) // count] for i in range(count)]

    def _below(self, count: int) -> int:
        return int(self._random() * count)
