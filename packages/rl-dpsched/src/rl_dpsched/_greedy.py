"""One-pass placements, and the bounds that say when one cannot be beaten.

An item is an index into `costs` and `sizes`, both positive integers. A bin is a list of items.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

Bin = list[int]


def total(items: Iterable[int], values: Sequence[int]) -> int:
    return sum(map(values.__getitem__, items))


def heaviest_first(items: Iterable[int], costs: Sequence[int], count: int) -> list[Bin]:
    """Put each item, heaviest first, in the lightest of `count` bins."""
    bins: list[Bin] = [[] for _ in range(count)]
    # A key is load * count + bin, since integers compare faster than pairs.
    keys = list(range(count))
    for item in sorted(items, key=costs.__getitem__, reverse=True):
        key = keys[0]
        bins[key % count].append(item)
        heapq.heapreplace(keys, key + costs[item] * count)
    return bins


def lightest_with_room(
    items: Iterable[int], costs: Sequence[int], sizes: Sequence[int], cap: int, count: int
) -> list[Bin] | None:
    """Put each item, largest first, in the lightest bin with room; None if one finds no room."""
    bins: list[Bin] = [[] for _ in range(count)]
    used = [0] * count
    keys = list(range(count))
    # Bins too full for the current item wait here, emptiest first, for a smaller one.
    waiting: list[tuple[int, int]] = []
    by_cost = sorted(items, key=costs.__getitem__, reverse=True)
    for item in sorted(by_cost, key=sizes.__getitem__, reverse=True):
        most = cap - sizes[item]
        while waiting and waiting[0][0] <= most:
            heapq.heappush(keys, heapq.heappop(waiting)[1])
        while keys and used[keys[0] % count] > most:
            key = heapq.heappop(keys)
            heapq.heappush(waiting, (used[key % count], key))
        if not keys:
            return None
        key = keys[0]
        bins[key % count].append(item)
        used[key % count] += sizes[item]
        heapq.heapreplace(keys, key + costs[item] * count)
    return bins


def first_fit_decreasing(items: Iterable[int], sizes: Sequence[int], cap: int) -> list[Bin]:
    """First fit decreasing, built one bin at a time so that it needs no search over bins."""
    by_size: dict[int, list[int]] = {}
    for item in items:
        by_size.setdefault(sizes[item], []).append(item)
    remaining = sorted(by_size)
    bins = []
    while remaining:
        room = cap
        packed = []
        while fitting := bisect_right(remaining, room):
            size = remaining[fitting - 1]
            same_size = by_size[size]
            packed.append(same_size.pop())
            room -= size
            if not same_size:
                del remaining[fitting - 1]
        bins.append(packed)
    return bins


def split_bins(bins: Iterable[Bin], costs: Sequence[int], count: int) -> list[Bin]:
    """Make `count` new bins by halving the heaviest, with empty ones if none can be halved."""
    result = [items.copy() for items in bins if items]
    heap = [(-total(items, costs), i) for i, items in enumerate(result) if len(items) > 1]
    heapq.heapify(heap)
    while heap and len(result) < count:
        index = heapq.heappop(heap)[1]
        result[index], half = heaviest_first(result[index], costs, 2)
        result.append(half)
        for i in (index, len(result) - 1):
            if len(result[i]) > 1:
                heapq.heappush(heap, (-total(result[i], costs), i))
    return result + [[] for _ in range(count - len(result))]


def least_peak(costs: Iterable[int], count: int) -> int:
    """A lower bound on the heaviest of `count` bins."""
    ordered = sorted(costs, reverse=True)
    sums = [0, *accumulate(ordered)]
    # Every load is a multiple of this, so the mean can be rounded up to one.
    unit = math.gcd(*ordered)
    mean = -(-sums[-1] // (count * unit)) * unit
    # Of the heaviest k * count + 1 items, some bin holds k + 1.
    crowded = max(
        sums[last + 1] - sums[last - k] for k, last in enumerate(range(0, len(ordered), count))
    )
    return max(mean, crowded)


def fewest_bins(sizes: Iterable[int], cap: int) -> int:
    """A lower bound on the bins of `cap` that hold these sizes."""
    ordered = sorted(sizes)
    sums = [0, *accumulate(ordered)]
    count = len(ordered)
    small = bisect_right(ordered, cap // 2)
    best = max(count - small, -(-sums[-1] // cap))
    # Martello and Toth's bound: nothing of `size` or more joins an item over cap - size.
    for size in set(ordered[:small]):
        start, alone = bisect_left(ordered, size), bisect_right(ordered, cap - size)
        by_volume = count - alone - (sums[start] - sums[alone]) // cap
        by_number = -(-(count - start) // (cap // size))
        best = max(best, by_volume, by_number)
    return best
