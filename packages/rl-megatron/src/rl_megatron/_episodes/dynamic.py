"""Dynamic sampling: draw further prompts until a step has enough groups whose rewards differ.

A step takes each source's prompts in order, up to the one that completes that source's share.
What a round drew past that one is thrown away, and the next step draws those prompts again. So the
size of the rounds, like the layout and the timing, changes nothing but the speed.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rl_megatron._config import Sampling
from rl_megatron._episodes.worker import Group

# Begins so many further prompts of each source.
Round = Callable[[Mapping[str, int]], Callable[[], list[Group]]]

_SPARE = 1.1  # a round too small costs another, which waits for its own longest answer


@dataclass(frozen=True)
class Selection:
    """One source's groups in a step."""

    kept: list[Group]
    used: list[Group]  # of all the prompts that the step has taken
    lacking: int = 0  # how many of `kept` have equal rewards, as the limit was reached


def differs(group: Group) -> bool:
    return len({one.episode.reward for one in group} - {None}) > 1


def begin_selection(
    sampling: Sampling, wanted: Mapping[str, int], begin: Round, guesses: Mapping[str, float]
) -> Callable[[], dict[str, Selection]]:
    """Begin the first round, on a guess of the share that differ. Call the result for the rest."""
    drawn: dict[str, list[Group]] = {source: [] for source in wanted}

    def round_size(source: str) -> int:
        groups = drawn[source]
        if not sampling.dynamic:
            return wanted[source] - len(groups)
        useful = sum(map(differs, groups))
        share = max(1, useful) / len(groups) if groups else guesses.get(source, 1)
        missing = max(0, wanted[source] - useful)
        size = missing if share == 1 else math.ceil(_SPARE * missing / share)
        return min(size, wanted[source] * sampling.dynamic_limit - len(groups))

    def next_round() -> Callable[[], list[Group]] | None:
        sizes = {source: size for source in wanted if (size := round_size(source))}
        return begin(sizes) if sizes else None

    first = next_round()

    def finish() -> dict[str, Selection]:
        under_way = first
        while under_way is not None:
            for group in under_way():
                drawn[group[0].source].append(group)
            under_way = next_round()
        if not sampling.dynamic:
            return {source: Selection(groups, groups) for source, groups in drawn.items()}
        return {source: select(groups, wanted[source]) for source, groups in drawn.items()}

    return finish


def select(groups: list[Group], wanted: int) -> Selection:
    """The first so many groups whose rewards differ, and as few others as fill the step."""
    useful = [at for at, group in enumerate(groups) if differs(group)][:wanted]
    if len(useful) == wanted:
        return Selection([groups[at] for at in useful], groups[: useful[-1] + 1])
    # The step keeps its size, which its mini-batches and its averages count on.
    others = sorted(
        set(range(len(groups))) - set(useful),
        key=lambda at: (all(one.episode.reward is None for one in groups[at]), at),
    )
    kept = sorted(useful + others[: wanted - len(useful)])
    return Selection([groups[at] for at in kept], groups, wanted - len(useful))
