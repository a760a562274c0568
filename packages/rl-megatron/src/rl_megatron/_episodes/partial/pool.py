"""One source's groups in flight, during the draw of one step. All ranks decide alike."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from rl_megatron._config import Sampling
from rl_megatron._episodes.mix import Mix, Pick
from rl_megatron._episodes.partial.choice import first_to_end, in_time
from rl_megatron._episodes.partial.group import GroupInFlight


@dataclass
class SourceGroups:
    """What a source carries from one step to the next.

    Attributes:
        waiting: Prompts that were drawn, and must begin again before any new one.
    """

    groups: list[GroupInFlight] = field(default_factory=list)
    waiting: list[Pick] = field(default_factory=list)


class StepChoice:
    """Tops a source's groups up, and says which of them the step takes.

    Args:
        coming: The source's new prompts.
        can_pause: If not, a group that begins early would only grow old, so none does.

    Attributes:
        begun: The prompts that it has taken from `coming`.
    """

    def __init__(
        self,
        source: str,
        carried: SourceGroups,
        coming: Iterator[Pick],
        step: int,
        mix: Mix,
        sampling: Sampling,
        *,
        can_pause: bool,
    ) -> None:
        self._carried = carried
        self._coming = coming
        self._step = step
        self._staleness = sampling.staleness_limit

        @functools.cache
        def room(last_step: int) -> int:
            prompts = sampling.prompts_per_step * max(0, last_step - step + 1)
            return mix.shares(step, prompts).get(source, 0)

        self._room = room
        self.share = room(step)
        # Its part of the next so many prompts, which the coming steps are sure to have room for.
        in_flight = mix.shares(step, sampling.groups_in_flight).get(source, 0)
        self._in_flight = in_flight if can_pause else self.share
        self._most_dropped = self.share * (sampling.dynamic_limit - 1) * sampling.dynamic
        self.begun: list[Pick] = []

    def last_step(self, group: GroupInFlight) -> int:
        """Step `n` trains the weights of version `n - 1`."""
        return group.version + self._staleness + 1

    def in_time(self, groups: list[GroupInFlight]) -> list[GroupInFlight]:
        return in_time(groups, self.last_step, self._room)

    def to_begin(self) -> Iterator[Pick]:
        """The prompts that fill the source's places in flight."""
        carried = self._carried
        for _ in range(self._in_flight - len(carried.groups) + len(self.dropped())):
            if carried.waiting:
                yield carried.waiting.pop(0)
            else:
                self.begun.append(next(self._coming))
                yield self.begun[-1]

    def dropped(self) -> list[GroupInFlight]:
        """Those that dynamic sampling passes over, up to its limit."""
        return [group for group in self._ended() if group.is_equal][: self._most_dropped]

    def taken(self) -> list[GroupInFlight]:
        dropped = set(self.dropped())
        every = [group for group in self._carried.groups if group not in dropped]
        ended = (group for group in self._ended() if group not in dropped)
        return first_to_end(ended, self.last_step, every, self._step, self._room)

    @property
    def is_complete(self) -> bool:
        return len(self.taken()) == self.share

    def _ended(self) -> list[GroupInFlight]:
        ended = (group for group in self._carried.groups if group.ended is not None)
        return sorted(ended, key=lambda group: (group.ended, group.pick.position))
