"""The two usual ways to plan a step, written plainly and held to the planner's rules.

Both return each rank's micro-batches of indices into `sizes`, the padded lengths.
"""

import heapq


def karmarkar_karp(weights, count):
    """Largest differencing into `count` parts of equal size, give or take one."""
    ascending = sorted(range(len(weights)), key=weights.__getitem__)
    heap = []

    def push(number, parts):
        parts.sort(key=lambda part: -part[0])
        heapq.heappush(heap, (parts[-1][0] - parts[0][0], number, parts))

    for end in range(len(weights), 0, -count):
        row = [(weights[i], [i]) for i in ascending[max(0, end - count) : end]]
        push(end, row + [(0, []) for _ in range(count - len(row))])
    while len(heap) > 1:
        (_, number, first), (_, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        push(number, [(a + b, x + y) for (a, x), (b, y) in zip(first, second[::-1], strict=True)])
    return [sorted(items) for _, items in heap[0][2]]


def first_fit_decreasing(sizes, cap):
    """First fit over a tree of the most room below each node, so that 65,536 samples are quick."""
    leaves = 1 << len(sizes).bit_length()
    room, bins = [cap] * (2 * leaves), {}
    for sample in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        size, node = min(sizes[sample], cap), 1
        while node < leaves:
            node = 2 * node + (room[2 * node] < size)
        bins.setdefault(node, []).append(sample)
        room[node] -= size
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return list(bins.values())


def pack_then_deal(sizes, costs, dp, cap, group=1):
    """First-fit-decreasing micro-batches, split until they divide, dealt by Karmarkar–Karp."""
    bins = first_fit_decreasing(sizes, cap)
    while len(bins) % (dp * group):
        largest = max(bins, key=lambda batch: (len(batch) > 1, sum(sizes[i] for i in batch)))
        bins.append(largest[1::2])
        del largest[1::2]
    weights = [sum(costs[i] for i in batch) for batch in bins]
    return [[bins[i] for i in part] for part in karmarkar_karp(weights, dp)]


def deal_then_pack(sizes, costs, dp, cap, group=1):
    """Karmarkar–Karp over ranks, then first-fit-decreasing on each, with empty ones to match."""
    ranks = [
        [[part[i] for i in batch] for batch in first_fit_decreasing([sizes[i] for i in part], cap)]
        for part in karmarkar_karp(costs, dp)
    ]
    count = -(-max(map(len, ranks)) // group) * group
    return [rank + [[] for _ in range(count - len(rank))] for rank in ranks]


def score(ranks, costs):
    """The busiest rank's cost over max(mean rank cost, heaviest sample)."""
    loads = [sum(costs[i] for batch in rank for i in batch) for rank in ranks]
    return max(loads) / max(sum(loads) / len(loads), max(costs))
