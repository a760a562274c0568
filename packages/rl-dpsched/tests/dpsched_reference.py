"""The five rules and an exhaustive search, written without the package's help."""

import math
from functools import cache
from itertools import chain


def tokens(lengths, layout):
    """A micro-batch's tokens, padding included."""
    if layout.pad_to:
        lengths = [max(lengths) for _ in lengths]
    pieces = 2 * layout.cp if layout.cp > 1 else 1
    piece = sum(math.ceil(n / (pieces * layout.chunk)) * layout.chunk for n in lengths)
    on_device = piece * pieces // layout.cp
    while on_device % layout.tp or on_device % layout.pad_multiple or on_device % min(pieces, 2):
        on_device += 1
    return on_device * layout.cp


def fits(lengths, layout):
    if layout.max_tokens_per_gpu is None:
        return len(lengths) <= (layout.micro_batch_size or len(lengths))
    return len(lengths) <= 1 or tokens(lengths, layout) <= layout.max_tokens_per_gpu * layout.cp


def check_rules(steps, leftover, lengths, ids, per_step, layout):
    """Rules 1 to 4 for `steps[s][rank][micro_batch]`."""
    order = list(dict.fromkeys(ids))
    for number, ranks in enumerate(steps):
        wanted = set(order[number * per_step : (number + 1) * per_step])
        batches = list(chain(*ranks))
        assert sorted(chain(*batches)) == [i for i, key in enumerate(ids) if key in wanted]
        assert len(ranks) == layout.dp
        assert {len(rank) for rank in ranks} == {len(ranks[0])}
        assert len(ranks[0]) % layout.micro_batch_group == 0
        assert all(fits([lengths[i] for i in batch], layout) for batch in batches)
    rest = set(order[len(steps) * per_step :])
    assert list(leftover) == [i for i, key in enumerate(ids) if key in rest]


def splits(items, most):
    """Every way to cut `items` into at most `most` unordered, non-empty parts."""
    if not items:
        yield ()
        return
    for parts in splits(items[1:], most):
        if len(parts) < most:
            yield (items[:1], *parts)
        for i, part in enumerate(parts):
            yield (*parts[:i], items[:1] + part, *parts[i + 1 :])


def best_possible(lengths, layout, cost):
    """The least (busiest rank's cost, micro-batches a rank) over every placement."""

    @cache
    def batches(rank):
        ways = (p for p in splits(rank, len(rank)) if all(fits(batch, layout) for batch in p))
        group = layout.micro_batch_group
        return math.ceil(min(map(len, ways)) / group) * group

    peaks = {p: max(sum(map(cost, rank)) for rank in p) for p in splits(tuple(lengths), layout.dp)}
    least = min(peaks.values())
    return least, min(max(map(batches, p)) for p, peak in peaks.items() if peak == least)


def can_pack(lengths, count, cap, cost, limit):
    """Whether `count` micro-batches can hold these samples with none costing over `limit`."""
    ordered = sorted(lengths, reverse=True)

    @cache
    def search(done, batches):
        if done == len(ordered):
            return True
        n = ordered[done]
        return any(
            search(done + 1, tuple(sorted([*batches[:i], grown, *batches[i + 1 :]])))
            for i, (load, size) in enumerate(batches)
            if (grown := (load + cost(n), size + n))[0] <= limit and grown[1] <= cap
        )

    return search(0, ((0, 0),) * count)
