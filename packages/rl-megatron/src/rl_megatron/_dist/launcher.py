"""The seam between a command and whatever gives it ranks: this host, Ray, torchrun or Slurm."""

import pickle
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from rl_megatron._config import Layout
from rl_megatron._dist import signals
from rl_megatron._dist.messages import pack
from rl_megatron._errors import InputError, RunError, Stopped

LauncherName = Literal["local", "ray"]
# One for each rank, or one that all ranks make.
Calls = Sequence[Callable[[], Any]]

POLL_SECONDS = 0.1
# After an error that all ranks know of, they still save and close.
_CLOSING_SECONDS = 60


class RankLost(RunError):
    """A rank, its device or its node has failed. Unlike a mistake, that may not happen again."""

    was_killed = False


class NoRoom(InputError):
    """There are too few devices for a layout. `room` is the number of ranks that would fit."""

    def __init__(self, message: str, room: int = 0) -> None:
        super().__init__(message)
        self.room = room


@dataclass(frozen=True)
class Report:
    """How a call ended on one rank, and when."""

    time: float
    result: bytes | None = None  # packed, and only from rank 0
    error: Exception | None = None
    is_shared: bool = False  # whether all ranks know of the error, and so will end by themselves
    has_died: bool = False


class Launcher(ABC):
    """Runs work on the ranks of a layout.

    Attributes:
        is_remote: Whether the ranks may lack files that this process has.
    """

    is_remote = False

    @abstractmethod
    def run(self, layout: Layout, calls: Calls) -> Any:
        """Make the calls, and return this rank's result, or rank 0's if this process is none."""


class JoinedJob(Launcher):
    """torchrun, Slurm or the caller has started the ranks, and this process is one of them."""

    def run(self, layout: Layout, calls: Calls) -> Any:
        (work,) = calls
        return work()


class Starter(Launcher):
    """A launcher that starts ranks itself, and so can keep them for a script, or start again."""

    @abstractmethod
    def start(self, layout: Layout) -> AbstractContextManager["RankGroup"]:
        """Ranks that have their process group, and end with the block. Raises `NoRoom`."""

    @abstractmethod
    def after_loss(self, layout: Layout, lost: RankLost) -> None:
        """Find out what is left, before the next `start`."""

    def run(self, layout: Layout, calls: Calls) -> Any:
        stops: list[int] = []

        def give_up(number: int, _: object) -> NoReturn:
            stops.append(number)
            raise signals.stopped_by(number)

        with (
            signals.handling(signals.notices(), give_up),
            self.start(layout) as ranks,
            signals.listening(),
        ):
            if stops:  # Ray may drop an exception that a handler raises during one of its waits
                raise signals.stopped_by(stops[0])
            return ranks.call(calls)


class RankGroup(ABC):
    """Ranks that a `Starter` has started. They make one call at a time, all together.

    Attributes:
        grace: After one rank's failure, the seconds to wait for the others' causes.
        is_in_step: False once a call has left some ranks dead, or at another point than the rest.
    """

    grace = 0.5
    is_in_step = True

    def __init__(self, size: int, *, shares_script: bool = False) -> None:
        self.size = size
        self._shares_script = shares_script

    @abstractmethod
    def send(self, messages: Sequence[bytes]) -> None:
        """Begin a call, with a packed function for each rank, or one for all."""

    @abstractmethod
    def receive(self) -> dict[int, Report]:
        """The ranks that have ended the call since last time. Waits for about `POLL_SECONDS`."""

    @abstractmethod
    def signal(self, number: int) -> None:
        """Send it to every rank."""

    def call(self, calls: Calls) -> Any:
        """Rank 0's result, or the first cause of a failure: the others follow from it."""
        return self.call_packed([pack(x, shares_script=self._shares_script) for x in calls])

    def call_packed(self, messages: Sequence[bytes]) -> Any:
        self.is_in_step = False
        self.send(messages)
        reports = self._reports()
        self.is_in_step = len(reports) == self.size and _ended_alike(list(reports.values()))
        if any(report.error is not None for report in reports.values()):
            raise _first_cause(list(reports.values()))
        return pickle.loads(reports[0].result or b"")

    def _reports(self) -> dict[int, Report]:
        """Wait for all ranks, or for a little longer than the first failure."""
        reports: dict[int, Report] = {}
        deadline = float("inf")
        has_told = False
        while len(reports) < self.size and time.monotonic() < deadline:
            if not has_told and (number := signals.received()):
                has_told = True
                # They ignore Ctrl-C itself, which a terminal sends to them all.
                self.signal(signal.SIGUSR1 if number == signal.SIGINT else number)
            for rank, report in self.receive().items():
                reports[rank] = report
                if report.error is not None:
                    patience = _CLOSING_SECONDS if report.is_shared else self.grace
                    deadline = min(deadline, time.monotonic() + patience * (not report.has_died))
        return reports


def _ended_alike(reports: list[Report]) -> bool:
    if any(report.has_died or isinstance(report.error, RankLost) for report in reports):
        return False
    # An unexpected error's text begins with its rank's number.
    causes = {str(report.error).split(" failed: ", 1)[-1] for report in reports}
    return len(causes) == 1 or all(report.is_shared for report in reports)


def _first_cause(reports: list[Report]) -> BaseException:
    def order(report: Report) -> tuple[bool, bool, float]:
        # A broken connection follows from another rank's error, whatever two hosts' clocks say.
        return not report.has_died, isinstance(report.error, RankLost), report.time

    first = min((report for report in reports if report.error is not None), key=order)
    error = first.error or RunError()
    if (number := signals.received()) is None:
        return error
    if isinstance(error, Stopped) and number == signal.SIGINT:
        return KeyboardInterrupt()
    if not isinstance(error, RankLost):
        return error
    if first.has_died and not error.was_killed:  # of the signal, before it had begun to listen
        return signals.stopped_by(number)
    return RunError(str(error))  # a run that was told to stop must not be started again
