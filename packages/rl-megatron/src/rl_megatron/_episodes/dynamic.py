"""Dynamic sampling: draw further prompts until a step has enough groups whose rewards differ.

A step takes its prompts in order, up to the one that completes it. What a round drew past that
one is thrown away, and the next step draws those prompts again. So the size of the rounds, like
the layout and the timing, changes nothing but the speed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rl_megatron._config import Sampling
from rl_megatron._episodes.worker import Group

Round = Callable[[int, int], Callable[[], list[Group]]]  # begins the step's prompts from, and to

_SPARE = 1.1  # a round too small costs another, which waits for its own longest answer


@dataclass(frozen=True)
class Selection:
    kept: list[Group]
    used: list[Group]  # of all the prompts that the step has taken
    lacking: int = 0  # how many of `kept` have equal rewards, as the limit was reached


def differs(group: Group) -> bool:
    return len({one.episode.reward for one in group} - {None}) > 1


def begin_selection(
    sampling: Sampling, begin: Round, useful_share: float
) -> Callable[[], Selection]:
    """Begin the first round, on a guess of the share that differ. Call the result for the rest."""
    wanted = sampling.prompts_per_step
    if not sampling.dynamic:
        only = begin(0, wanted)
        return lambda: Selection(groups := only(), groups)
    limit = wanted * sampling.dynamic_limit

    def next_round(drawn: int, missing: int, share: float) -> Callable[[], list[Group]]:
        size = missing if share == 1 else math.ceil(_SPARE * missing / share)
        return begin(drawn, min(limit, drawn + size))

    first = next_round(0, wanted, useful_share)

    def finish() -> Selection:
        groups = first()
        while True:
            useful = [at for at, group in enumerate(groups) if differs(group)][:wanted]
            if len(useful) == wanted:
                return Selection([groups[at] for at in useful], groups[: useful[-1] + 1])
            if len(groups) == limit:
                break
            share = max(1, len(useful)) / len(groups)
            groups += next_round(len(groups), wanted - len(useful), share)()
        # The step keeps its size, which its mini-batches and its averages count on.
        others = sorted(
            set(range(limit)) - set(useful),
            key=lambda at: (all(one.episode.reward is None for one in groups[at]), at),
        )
        kept = sorted(useful + others[: wanted - len(useful)])
        return Selection([groups[at] for at in kept], groups, wanted - len(useful))

    return finish
