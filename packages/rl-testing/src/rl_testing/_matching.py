"""The supervisor's half of the collective check: it pairs the calls that the ranks report.

Ranks never wait for it, so the check adds no synchronisation of its own.
"""

import time
from collections.abc import Hashable
from dataclasses import dataclass

from rl_testing._failures import format_frame

# A broadcast or a gather can finish on one rank before another has called it, so a circle of
# waiting ranks counts as a deadlock only after it has stood still for this long.
_DEADLOCK_SECONDS = 2.0


@dataclass(frozen=True)
class Call:
    """One rank's part in the `number`th operation on a channel: a group, or a pair within one."""

    channel: Hashable
    number: int
    members: tuple[int, ...]
    text: str
    signature: Hashable  # Equal on all members.
    site: tuple[tuple[str, int, str], ...]
    # For an all-to-all: the number of elements sent to, and expected from, each member.
    split_sizes: tuple[list[int], list[int]] | None = None


@dataclass(frozen=True)
class Waiting:
    """The rank is blocked on `call`, or on nothing."""

    call: Call | None


@dataclass(frozen=True)
class Unmatchable:
    """A receive from any source may take the messages on these channels."""

    channels: frozenset[Hashable]


class Matcher:
    """Pairs the ranks' calls. `mismatch` describes the first disagreement."""

    def __init__(self) -> None:
        self.mismatch: str | None = None
        self._open: dict[tuple[Hashable, int], dict[int, Call]] = {}
        self._waiting: dict[int, tuple[Call, float]] = {}
        self._returned: set[int] = set()
        self._unmatchable: set[Hashable] = set()

    def note(self, rank: int, message: Call | Waiting | Unmatchable) -> None:
        match message:
            case Unmatchable(channels):
                self._unmatchable |= channels
                self._open = {k: v for k, v in self._open.items() if k[0] not in channels}
            case Waiting(None):
                self._waiting.pop(rank, None)
            case Waiting(Call() as call):
                self._waiting[rank] = (call, time.monotonic())
            case Call() if message.channel not in self._unmatchable:
                self._pair(rank, message)

    def note_return(self, rank: int) -> None:
        self._returned.add(rank)
        for calls in self._open.values():
            self._check_for_returned_member(calls)

    def look_for_deadlock(self) -> None:
        since = time.monotonic() - _DEADLOCK_SECONDS
        stuck = {rank: call for rank, (call, start) in self._waiting.items() if start < since}
        # Drop ranks that wait only for ranks still at work. Whoever is left waits on a cycle.
        while free := [rank for rank in stuck if not self._absent(stuck[rank]) & stuck.keys()]:
            for rank in free:
                del stuck[rank]
        if stuck:
            self._fail("these ranks wait for each other in different calls", stuck)

    def _pair(self, rank: int, call: Call) -> None:
        key = (call.channel, call.number)
        calls = self._open.setdefault(key, {})
        for other_rank, other in calls.items():
            if call.signature != other.signature or _splits_differ(rank, call, other_rank, other):
                problem = f"ranks {list(call.members)} differ at their call number {call.number}"
                self._fail(problem, {rank: call, other_rank: other})
        calls[rank] = call
        self._check_for_returned_member(calls)
        if len(calls) == len(call.members):
            del self._open[key]

    def _absent(self, call: Call) -> set[int]:
        """The members that have not made this call."""
        calls = self._open.get((call.channel, call.number))
        return set(call.members) - calls.keys() if calls else set()

    def _check_for_returned_member(self, calls: dict[int, Call]) -> None:
        if gone := self._absent(next(iter(calls.values()))) & self._returned:
            self._fail(f"rank {min(gone)} returned without joining this call", calls)

    def _fail(self, problem: str, calls: dict[int, Call]) -> None:
        if self.mismatch is None:
            parts = [f"collective mismatch: {problem}"]
            for rank, call in sorted(calls.items()):
                title = f"rank {rank} called {call.text} with ranks {list(call.members)}"
                parts.append("\n".join([title, *(format_frame(*frame) for frame in call.site)]))
            self.mismatch = "\n\n".join(parts)


def _splits_differ(rank: int, call: Call, other_rank: int, other: Call) -> bool:
    if call.split_sizes is None or other.split_sizes is None:
        return False
    mine, theirs = call.members.index(rank), call.members.index(other_rank)
    (sends, expects), (other_sends, other_expects) = call.split_sizes, other.split_sizes
    return sends[theirs] != other_expects[mine] or other_sends[mine] != expects[theirs]
