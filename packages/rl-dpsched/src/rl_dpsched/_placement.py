"""One step's samples onto ranks and into micro-batches.

The ranks are balanced as if there were no cap, and each is packed. Mostly that already meets the
lower bound on micro-batches. Otherwise the whole step is packed into fewer, those are dealt out,
and the ranks are balanced again by trades that respect the cap.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from rl_dpsched._checks import round_up
from rl_dpsched._exchange import Exchange
from rl_dpsched._greedy import (
    Bin,
    fewest_bins,
    first_fit_decreasing,
    heaviest_first,
    least_peak,
    lightest_with_room,
    split_bins,
    total,
)
from rl_dpsched._layout import Layout

Ranks = list[list[Bin]]

# How much heavier the busiest rank may get to save a micro-batch, each of which has a fixed cost.
DEFAULT_TOLERANCE = 0.0015


class TooFewSamplesError(ValueError):
    """A step cannot give every micro-batch a sample."""


def require_samples(samples: int, count: int, dp: int) -> None:
    if samples < dp * count:
        raise TooFewSamplesError(
            f"a step of {samples} samples cannot fill {count} micro-batches on each of {dp} "
            "ranks, and empty ones are not allowed"
        )


def place(
    samples: Sequence[int],
    lengths: Sequence[int],
    costs: Sequence[float],
    layout: Layout,
    *,
    allow_empty: bool,
    tolerance: float = DEFAULT_TOLERANCE,
) -> Ranks:
    """Each rank's micro-batches of `samples`, which index `lengths` and `costs`."""
    weights = _integer_costs([costs[i] for i in samples])
    sizes, cap = sizes_and_cap([lengths[i] for i in samples], layout)
    # Numbered heaviest first, the items are read from memory in order.
    order = np.argsort(-weights, kind="stable")
    by_weight = np.array(samples)[order]
    weights = weights[order]
    sizes = sizes[order]
    search = _RankSearch(weights.tolist(), sizes.tolist(), cap, layout, allow_empty)
    ranks = search.dynamic(tolerance) if layout.max_tokens_per_gpu else search.static()
    count = search.micro_batches(ranks)
    # The ranks share one budget of trades, so planning does not slow down as DP grows.
    # A lone rank gets no more of it than its micro-batches have any use for.
    work = min((2048 + len(samples) // 128) // layout.dp, 256 + 2 * count)
    placed = []
    for rank in ranks:
        # Renumbered from 0, one rank's items stay in the processor's cache.
        items = np.fromiter(chain.from_iterable(rank), np.int64)
        bins = [list(range(*span)) for span in pairwise(accumulate(map(len, rank), initial=0))]
        batches = _even_out(bins, weights[items].tolist(), sizes[items].tolist(), cap, count, work)
        indices = by_weight[items].tolist()
        placed.append([sorted([indices[item] for item in batch]) for batch in batches])
    return placed


def sizes_and_cap(lengths: Sequence[int], layout: Layout) -> tuple[np.ndarray, int]:
    """What each sample takes up in a micro-batch, and what a micro-batch holds, in one unit."""
    count = len(lengths)
    if layout.token_cap is None:
        return np.ones(count, np.int64), min(layout.micro_batch_size or count, count)
    unit = layout.sample_multiple
    cap = max(1, (layout.token_cap - layout.token_cap % layout.micro_batch_multiple) // unit)
    # A longer sample counts as exactly full, so it sits alone.
    return np.minimum(cap, -(-np.array(lengths, np.int64) // unit)), cap


def _integer_costs(costs: Sequence[float]) -> np.ndarray:
    """Costs scaled by a power of two to total about 2**50, so that every sum is exact."""
    shift = 50 - math.frexp(math.fsum(costs))[1]
    return np.maximum(1, np.ldexp(np.array(costs, np.float64), shift).astype(np.int64))


def _even_out(
    bins: list[Bin], costs: list[int], sizes: list[int], cap: int, count: int, work: int
) -> list[Bin]:
    """Spread one rank's items over `count` micro-batches of like cost, in running order."""
    even = lightest_with_room(range(len(costs)), costs, sizes, cap, count)
    # Where the greedy pass finds no room, the given packing is the proof that the items fit.
    even = even or split_bins(bins, costs, count)
    if 1 < count < len(costs):
        mean = sum(costs) // count
        exchange = Exchange([[batch] for batch in even], costs, sizes, cap)
        goal = mean + mean // 100
        patience = min(128, 4 * count**2)
        exchange.lower_peak(max(goal, least_peak(costs, count)), work, patience)
        exchange.level(goal, min(work, exchange.tried + 6 * count), partners=3)
    ordered = sorted(filter(None, even), key=lambda batch: total(batch, costs))
    # The pipeline fills on the first micro-batch and drains on the last, so those are light.
    return [*ordered[1::2], *ordered[::2][::-1], *([] for _ in range(count - len(ordered)))]


class _RankSearch:
    """Finds each rank's items, with a packing that shows how few micro-batches they need."""

    def __init__(
        self, costs: list[int], sizes: list[int], cap: int, layout: Layout, allow_empty: bool
    ) -> None:
        self.costs = costs
        self.sizes = sizes
        self.cap = cap
        self.dp = layout.dp
        self.group = layout.micro_batch_group
        self.allow_empty = allow_empty
        self.items = range(len(costs))
        bound = least_peak(costs, self.dp)
        # The bound is often out of reach, and the last 0.01% is not worth the search.
        self.goal = bound + bound // 10_000

    def micro_batches(self, ranks: Ranks) -> int:
        return round_up(max(map(len, ranks)), self.group)

    def static(self) -> Ranks:
        """Place items of size 1, for which the number of micro-batches is known beforehand."""
        count = self._per_rank(-(-len(self.items) // self.cap))
        self._require_samples(count)
        room = count * self.cap
        least = self._least_items(count)
        ranks = [[rank] for rank in self._deal(self.costs, least, room)]
        self._balance(ranks, room if room < len(self.items) else None, least)
        return [[rank[i::count] for i in range(count)] for (rank,) in ranks]

    def dynamic(self, tolerance: float) -> Ranks:
        """The fewest micro-batches whose busiest rank is within `tolerance` of the best found."""
        low = self._per_rank(fewest_bins(self.sizes, self.cap))
        self._require_samples(low)
        # First ignore the cap: that gives the balance which a tighter packing is measured against.
        free = [[rank] for rank in heaviest_first(self.items, self.costs, self.dp)]
        best = self._balance(free, None, 0)
        ranks = [first_fit_decreasing(rank, self.sizes, self.cap) for (rank,) in free]
        count = self.micro_batches(ranks)
        usable = min(len(rank) for (rank,) in free) >= self._least_items(count)
        if usable and count == low:
            return ranks

        packed = first_fit_decreasing(self.items, self.sizes, self.cap)
        enough = self._per_rank(len(packed))
        found = [(count, best, ranks)] if usable else []
        high = count - self.group if usable else max(count, enough)
        # More micro-batches than samples would leave one empty.
        if not self.allow_empty:
            high = min(high, len(self.items) // (self.dp * self.group) * self.group)
        # First fit's count is the likeliest answer, so the bisection starts there.
        count = min(high, enough)
        while low <= high:
            fitted = self._pack_and_deal(packed, count)
            if fitted:
                peak = self._balance(fitted, self.cap, self._least_items(count))
                found.append((count, peak, fitted))
                best = min(best, peak)
            if fitted and peak - best <= best * tolerance:
                high = count - self.group
            else:
                low = count + self.group
            count = round_up((low + high) // 2, self.group)
        if not found:
            self._require_samples(enough)
        best = min(peak for _, peak, _ in found)
        return min(entry for entry in found if entry[1] - best <= best * tolerance)[2]

    def _balance(self, ranks: Ranks, cap: int | None, least_items: int) -> int:
        """Improve `ranks` in place and return the busiest one's cost."""
        exchange = Exchange(ranks, self.costs, self.sizes, cap, least_items)
        exchange.lower_peak(self.goal, work=400 + 24 * self.dp, patience=100 + 2 * self.dp)
        return exchange.peak

    def _pack_and_deal(self, packed: list[Bin], count: int) -> Ranks | None:
        """Ranks of `count` micro-batches each, if the items can be made to fit."""
        slots = count * self.dp
        if len(packed) > slots:
            # First fit needs too many bins. Levelling the sizes may still fit the cap.
            packed = heaviest_first(self.items, self.sizes, slots)
            squeeze = Exchange([[batch] for batch in packed], self.sizes, self.sizes)
            squeeze.lower_peak(self.cap, work=1000 + len(self.items) // 32, patience=200)
            if squeeze.peak > self.cap:
                return None
        bins = split_bins(packed, self.costs, slots)
        dealt = self._deal([total(batch, self.costs) for batch in bins], count, count)
        return [[bins[i] for i in rank] for rank in dealt]

    def _deal(self, costs: list[int], least: int, most: int) -> list[Bin]:
        """Deal the indices of `costs` to the ranks, from `least` to `most` each."""
        items = range(len(costs))
        dealt = lightest_with_room(items, costs, [1] * len(costs), most, self.dp)
        if dealt and min(map(len, dealt)) >= least:
            return dealt
        # Dealing in turn balances worse, but always gives the ranks equal counts, within one.
        ordered = sorted(items, key=costs.__getitem__, reverse=True)
        return [ordered[rank :: self.dp] for rank in range(self.dp)]

    def _per_rank(self, bins: int) -> int:
        return round_up(-(-bins // self.dp), self.group)

    def _least_items(self, count: int) -> int:
        return 0 if self.allow_empty else count

    def _require_samples(self, count: int) -> None:
        require_samples(len(self.items), self._least_items(count), self.dp)
