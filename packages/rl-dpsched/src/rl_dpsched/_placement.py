"""One step's samples onto ranks and into micro-batches."""

import math
from collections.abc import Sequence
from itertools import chain

from rl_dpsched._checks import round_up
from rl_dpsched._exchange import Exchange
from rl_dpsched._greedy import (
    Bin,
    fewest_bins,
    first_fit_decreasing,
    heaviest_first,
    least_peak,
    lightest_with_room,
    total,
)
from rl_dpsched._layout import Layout

Ranks = list[list[Bin]]

DEFAULT_TOLERANCE = 0.0015


class TooFewSamplesError(ValueError):
    """A step cannot give every micro-batch a sample."""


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
    sizes, cap = sizes_and_cap([lengths[i] for i in samples], layout)
    weights = _integer_costs([costs[i] for i in samples])
    search = _Search(weights, sizes, cap, layout, allow_empty)
    ranks = search.dynamic(tolerance) if layout.max_tokens_per_gpu else search.static()
    count = search.micro_batches(ranks)
    return [
        [sorted([samples[i] for i in batch]) for batch in search.even_out(rank, count)]
        for rank in ranks
    ]


def sizes_and_cap(lengths: Sequence[int], layout: Layout) -> tuple[list[int], int]:
    """What each sample takes up in a micro-batch, and what a micro-batch holds, in one unit."""
    if layout.token_cap is None:
        return [1] * len(lengths), min(layout.micro_batch_size or len(lengths), len(lengths))
    unit = layout.sample_multiple
    cap = max(1, (layout.token_cap - layout.token_cap % layout.micro_batch_multiple) // unit)
    # A longer sample counts as exactly full, so it sits alone.
    return [min(cap, -(-length // unit)) for length in lengths], cap


def _integer_costs(costs: Sequence[float]) -> list[int]:
    """Costs scaled by a power of two to total under 2**50, so that every sum is exact."""
    shift = 50 - math.frexp(math.fsum(costs))[1]
    return [int(math.ldexp(cost, shift)) or 1 for cost in costs]


class _Search:
    def __init__(
        self, costs: list[int], sizes: list[int], cap: int, layout: Layout, allow_empty: bool
    ) -> None:
        self.costs, self.sizes, self.cap = costs, sizes, cap
        self.dp, self.group, self.allow_empty = layout.dp, layout.micro_batch_group, allow_empty
        self.items = range(len(costs))
        bound = least_peak(costs, self.dp)
        self.goal = bound + bound // 10_000
        self.work = 400 + 24 * self.dp
        self.patience = 100 + 2 * self.dp

    def micro_batches(self, ranks: Ranks) -> int:
        return round_up(max(map(len, ranks)), self.group)

    def peak(self, ranks: Ranks) -> int:
        return max(total(chain.from_iterable(rank), self.costs) for rank in ranks)

    def static(self) -> Ranks:
        count = self._per_rank(-(-len(self.items) // self.cap))
        self._require_samples(count)
        room = count * self.cap
        ranks = [[rank] for rank in self._deal(self.costs, room, self._least_items(count))]
        exchange = Exchange(ranks, self.costs, self.sizes, room, self._least_items(count))
        exchange.lower_peak(self.goal, self.work, self.patience)
        return [[rank[i::count] for i in range(count)] for (rank,) in ranks]

    def dynamic(self, tolerance: float) -> Ranks:
        fewest = self._per_rank(fewest_bins(self.sizes, self.cap))
        self._require_samples(fewest)
        free = [[rank] for rank in heaviest_first(self.items, self.costs, self.dp)]
        Exchange(free, self.costs, self.sizes).lower_peak(self.goal, self.work, self.patience)
        ranks = [first_fit_decreasing(rank, self.sizes, self.cap) for (rank,) in free]
        count = self.micro_batches(ranks)
        found = []
        if min(len(rank) for (rank,) in free) >= self._least_items(count):
            if count == fewest:
                return ranks
            found.append(ranks)
        else:
            count = min(count, len(self.items) // self.dp // self.group * self.group) + self.group
        best = self.peak(ranks)
        packed = first_fit_decreasing(self.items, self.sizes, self.cap)
        low, high = fewest, count - self.group
        trial = min(high, self._per_rank(len(packed)))
        while low <= high:
            fitted = self._fit(packed, trial)
            if fitted:
                found.append(fitted)
                best = min(best, self.peak(fitted))
            if fitted and self.peak(fitted) <= best * (1 + tolerance):
                high = trial - self.group
            else:
                low = trial + self.group
            trial = round_up((low + high) // 2, self.group)
        if not found:
            self._require_samples(self._per_rank(len(packed)))
        limit = min(map(self.peak, found)) * (1 + tolerance)
        return min((ranks for ranks in found if self.peak(ranks) <= limit), key=self.micro_batches)

    def even_out(self, bins: list[Bin], count: int) -> list[Bin]:
        """Spread a rank's items over `count` micro-batches of like cost, in running order."""
        items = list(chain.from_iterable(bins))
        even = lightest_with_room(items, self.costs, self.sizes, self.cap, count)
        if even is None:
            even = split_bins([batch for batch in bins if batch], count, self.costs)
        mean = total(items, self.costs) // count
        exchange = Exchange([[batch] for batch in even], self.costs, self.sizes, self.cap)
        work = (1024 + len(self.items) // 32) // self.dp
        exchange.level(mean + mean // 100, min(work, 4 * count), 3)
        ordered = sorted(filter(None, even), key=lambda batch: total(batch, self.costs))
        # The pipeline fills on the first micro-batch and drains on the last, so those are light.
        return [*ordered[1::2], *ordered[::2][::-1], *([] for _ in range(count - len(ordered)))]

    def _fit(self, packed: list[Bin], count: int) -> Ranks | None:
        """The most balanced ranks found with `count` micro-batches each."""
        slots = count * self.dp
        if len(packed) <= slots:
            bins = split_bins([batch.copy() for batch in packed], slots, self.costs)
        else:
            bins = heaviest_first(self.items, self.sizes, slots)
            squeeze = Exchange([[batch] for batch in bins], self.sizes, self.sizes)
            squeeze.lower_peak(self.cap, 1000 + len(self.items) // 32, 200)
            if squeeze.peak > self.cap:
                return None
        dealt = self._deal([total(batch, self.costs) for batch in bins], count, count)
        ranks = [[bins[i] for i in rank] for rank in dealt]
        exchange = Exchange(ranks, self.costs, self.sizes, self.cap, self._least_items(count))
        exchange.lower_peak(self.goal, self.work, self.patience)
        return ranks

    def _deal(self, costs: list[int], most: int, least: int) -> list[Bin]:
        """Deal indices of `costs` to the ranks, from `least` to `most` each."""
        items, ones = range(len(costs)), [1] * len(costs)
        dealt = lightest_with_room(items, costs, ones, most, self.dp)
        if dealt and min(map(len, dealt)) >= least:
            return dealt
        ordered = sorted(items, key=costs.__getitem__, reverse=True)
        return [ordered[rank :: self.dp] for rank in range(self.dp)]

    def _per_rank(self, bins: int) -> int:
        return round_up(-(-bins // self.dp), self.group)

    def _least_items(self, count: int) -> int:
        return 0 if self.allow_empty else count

    def _require_samples(self, count: int) -> None:
        if len(self.items) < self.dp * self._least_items(count):
            raise TooFewSamplesError(
                f"a step of {len(self.items)} samples cannot fill {count} micro-batches on each "
                f"of {self.dp} ranks, and allow_empty is off"
            )


def split_bins(bins: list[Bin], count: int, costs: Sequence[int]) -> list[Bin]:
    """Make `count` bins by halving the heaviest, adding empty ones only when none can be halved."""
    import heapq

    heap = [(-total(batch, costs), i) for i, batch in enumerate(bins) if len(batch) > 1]
    heapq.heapify(heap)
    while heap and len(bins) < count:
        index = heapq.heappop(heap)[1]
        bins[index], half = heaviest_first(bins[index], costs, 2)
        bins.append(half)
        for i in (index, len(bins) - 1):
            if len(bins[i]) > 1:
                heapq.heappush(heap, (-total(bins[i], costs), i))
    return bins + [[] for _ in range(count - len(bins))]
