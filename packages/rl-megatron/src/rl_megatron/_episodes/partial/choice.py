"""Which of one source's groups a step takes: the first to end, unless older ones need the room.

Every group has a last step that may train on it. A step has a fixed size, so it must look ahead:
if more groups are due by some later step than the steps in between can take, it takes the excess.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

# How many groups the steps from the present one up to and including this one take together.
Room = Callable[[int], int]


def first_to_end(
    ended: Iterable[T], last_step: Callable[[T], int], every: Sequence[T], step: int, room: Room
) -> list[T]:
    """Up to `room(step)` of the `ended` groups, in their order. With fewer, more rounds are needed.

    `every` has all the groups in progress. Once they have all ended, the result is complete.
    """
    share = room(step)
    counts = Counter(map(last_step, every))
    # For each last step, how many groups that are due after it this step can afford to take.
    spare = {}
    due = 0
    for last in sorted(counts):
        due += counts[last]
        spare[last] = room(last) - due
    taken: list[T] = []
    for group in ended:
        earlier = [last for last in spare if last < last_step(group)]
        if len(taken) < share and all(spare[last] > 0 for last in earlier):
            taken.append(group)
            for last in earlier:
                spare[last] -= 1
    return taken


def in_time(groups: Iterable[T], last_step: Callable[[T], int], room: Room) -> list[T]:
    """As many of the groups as the coming steps can take, each by its last step."""
    kept: list[T] = []
    for group in sorted(groups, key=last_step):
        if len(kept) < room(last_step(group)):
            kept.append(group)
    return kept
