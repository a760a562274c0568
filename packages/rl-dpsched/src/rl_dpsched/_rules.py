"""The rules that a stored plan must keep."""

from itertools import chain
from typing import Any

from rl_dpsched._checks import whole_number
from rl_dpsched._layout import Layout


def check_rules(
    layout: Layout,
    lengths: list[int],
    rollouts: list[int],
    shared: list[int],
    steps: Any,
    leftover: Any,
) -> None:
    parts = [[i for rank in ranks for batch in rank for i in batch] for ranks in steps]
    placed = [whole_number("a sample index", i, least=0) for i in chain(*parts, leftover)]
    if sorted(placed) != list(range(len(lengths))):
        raise ValueError("a sample is missing, unknown or placed twice")
    if sum(len({rollouts[i] for i in part}) for part in [*parts, leftover]) != len(set(rollouts)):
        raise ValueError("a rollout is split between steps")
    for number, (ranks, part) in enumerate(zip(steps, parts, strict=True)):
        if not part:
            raise ValueError(f"step {number} has no samples")
        if len(ranks) != layout.dp:
            raise ValueError(f"step {number} has {len(ranks)} ranks where dp is {layout.dp}")
        if len(set(map(len, ranks))) > 1 or len(ranks[0]) % layout.micro_batch_group:
            raise ValueError(
                f"step {number}'s ranks do not share a number of micro-batches "
                "that is a multiple of micro_batch_group"
            )
        for batch in chain.from_iterable(ranks):
            own = [lengths[i] for i in batch]
            sizes = _tree_sizes(own, [shared[i] for i in batch]) if shared else own
            tokens = layout.micro_batch_tokens(sizes)
            over_cap = sum(sizes) > max(own, default=0) and tokens > (layout.token_cap or tokens)
            if over_cap or len(batch) > (layout.micro_batch_size or len(batch)):
                raise ValueError(f"step {number} has a micro-batch over the layout's limit")


def _tree_sizes(lengths: list[int], shared: list[int]) -> list[int]:
    """The distinct tokens of each tree in a micro-batch."""
    sizes: list[int] = []
    for before, length, common in zip([0, *lengths], lengths, shared, strict=False):
        if common > min(before, length):
            raise ValueError("a sample shares more tokens than it, or the one before it, has")
        sizes.append(length - common + (sizes.pop() if common else 0))
    return sizes
