"""Karmarkar and Karp's largest differencing method, for parts of equal size."""

import heapq
from collections.abc import Sequence
from operator import itemgetter

Part = tuple[float, list[int]]


def equal_parts(weights: Sequence[float], count: int) -> list[list[int]]:
    """Indices of `weights` in `count` parts of one size: heaviest part first, each ascending."""
    heap: list[tuple[float, tuple[float, int, int], list[Part]]] = []

    def standing(part: Part) -> tuple[float, int]:
        return part[0], part[1][0]

    def push(parts: list[Part]) -> None:
        # Ties go to the heavier part, then the longer, then the one that starts later.
        parts.sort(key=standing, reverse=True)
        weight, items = parts[0]
        heapq.heappush(heap, (parts[-1][0] - weight, (-weight, -len(items), -items[0]), parts))

    ascending = sorted(enumerate(weights), key=itemgetter(1))
    for start in range(0, len(ascending), count):
        push([(weight, [index]) for index, weight in ascending[start : start + count]])
    while len(heap) > 1:
        widest, other = heapq.heappop(heap)[2], heapq.heappop(heap)[2]
        push([(a + b, x + y) for (a, x), (b, y) in zip(widest, reversed(other), strict=True)])
    return [sorted(items) for _, items in heap[0][2]]
