"""A thread on each rank that keeps in touch with the others, whatever the main thread is doing.

It passes on a signal that reached only some ranks, and says who is behind when they stop meeting.
"""

import faulthandler
import json
import logging
import re
import signal
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from rl_megatron._dist import signals
from rl_megatron._dist.agree import RankError, is_shared, mark_shared, meetings, on_first_rank
from rl_megatron._dist.world import TIMEOUT_VARIABLE, group_timeout

# Shares of the timeout. NCCL aborts the process when that is up, so the verdict must come sooner.
_SUSPECT_AFTER = 0.7
_LISTEN_FOR = 0.15
_SAME_FAILURE_SECONDS = 5
_MAX_STACKS = 3
_MAX_FRAMES = 25
_WAITS = re.compile(r"\.wait\(|\.synchronize\(|\bdist\.(?!get_)\w+\(")
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)

_log = logging.getLogger(__name__)
_activity = ["starting"]


def now_doing(activity: str) -> None:
    """Name what this rank is busy with, such as "sampling for step 3"."""
    _activity[0] = activity


@contextmanager
def watched() -> Iterator[Callable[[BaseException], bool]]:
    """All ranks enter it. A time-out inside then names the ranks that were behind.

    It gives a function which tells a rank that has failed whether all the others have too.
    """
    now_doing("loading the model")
    if dist.get_world_size() == 1:
        yield lambda _: True
        return
    watch = _Watch(on_first_rank(lambda: uuid.uuid4().hex))
    watch.start()
    try:
        yield watch.all_failed_alike
    except RuntimeError as error:
        met, verdict = watch.verdict
        if met != meetings() or not _TIMED_OUT.search(str(error)):
            raise
        raise RankError(
            f"rank {dist.get_rank()} timed out ({TIMEOUT_VARIABLE}). {verdict}"
        ) from None
    finally:
        watch.has_ended.set()
        watch.join(5)
        watch.release_store()


class _Watch(threading.Thread):
    """It talks through the job's store, as a collective would wait for the stuck rank too."""

    def __init__(self, name: str) -> None:
        super().__init__(name="rl-megatron watch", daemon=True)
        store = dist.distributed_c10d._get_default_store()  # noqa: SLF001 (no public way)
        self._store: Any = dist.PrefixStore(f"rl-megatron/{name}", store)
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._watched = threading.get_ident()
        self._timeout = group_timeout().total_seconds()
        self.has_ended = threading.Event()
        self.verdict = -1, ""  # the number of meetings when it was reached, and its text

    def run(self) -> None:
        met, since = meetings(), time.monotonic()
        rounds = 0  # of comparing stacks, since that meeting
        has_relayed = False
        with suppress(RuntimeError):  # the store goes with its host
            while not self.has_ended.wait(min(0.5, self._timeout / 40)):
                # If this thread cannot run, as under a call that keeps the GIL, C prints the stack.
                faulthandler.dump_traceback_later(_SUSPECT_AFTER * self._timeout, file=2)
                has_relayed = has_relayed or self._relay_signal()
                if met != meetings():
                    met, since = meetings(), time.monotonic()
                    rounds = 0
                elif time.monotonic() - since > (rounds + 1) * _SUSPECT_AFTER * self._timeout:
                    rounds += 1
                    self._compare_stacks(met, rounds, time.monotonic() - since)
        faulthandler.cancel_dump_traceback_later()

    def release_store(self) -> None:
        """A traceback may keep this object alive, and with it the port of the store's server."""
        if not self.is_alive():
            self._store = None

    def all_failed_alike(self, error: BaseException) -> bool:
        """If not, a rank may be inside a collective, which a save's would be mistaken for."""
        if is_shared(error):
            return True
        with suppress(RuntimeError):
            found = self._exchange("failed", repr(error), _SAME_FAILURE_SECONDS)
            if list(found.values()) == [repr(error)] * self._ranks:
                mark_shared(error)
        return is_shared(error)

    def _exchange(self, topic: str, own: Any, seconds: float) -> dict[int, Any]:
        """The value of each rank that gives one in time."""
        keys = [f"{topic}/{rank}" for rank in range(self._ranks)]
        self._store.set(keys[self._rank], json.dumps(own))
        deadline = time.monotonic() + seconds
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        given = (rank for rank, key in enumerate(keys) if self._store.check([key]))
        return {rank: json.loads(self._store.get(keys[rank])) for rank in given}

    def _relay_signal(self) -> bool:
        if number := signals.delivered():
            # Ctrl-C travels as SIGUSR1, or a rank that had it too would count a second one.
            self._store.set("stop", str(signal.SIGUSR1 if number == signal.SIGINT else number))
        elif self._store.check(["stop"]):
            number = int(self._store.get("stop"))
            # A real signal, since only that interrupts a reward that keeps the main thread.
            if callable(signal.getsignal(number)):
                signal.pthread_kill(self._watched, number)
        return bool(number)

    def _compare_stacks(self, met: int, turn: int, seconds: float) -> None:
        stack = traceback.extract_stack(sys._current_frames()[self._watched])  # noqa: SLF001
        own = {
            "host": socket.gethostname(),
            "doing": _activity[0],
            "waits": bool(_WAITS.search(stack[-1].line or "")),
            "stack": "".join(traceback.format_list(stack[-_MAX_FRAMES:])),
        }
        states = self._exchange(f"{met}/{turn}", own, min(30, _LISTEN_FOR * self._timeout))
        self.verdict = met, _verdict(states, self._ranks)
        # Rank 0 may be the stuck one, so the first that answered speaks.
        if self._rank == min(states) and met == meetings():
            _log.warning("The ranks have not met for %.0f s. %s", seconds, self.verdict[1])


def _verdict(states: dict[int, dict[str, Any]], ranks: int) -> str:
    if silent := [rank for rank in range(ranks) if rank not in states]:
        return (
            f"Behind is {_named(silent)}, which does not answer: its process is stopped, its host "
            "is cut off, or a call keeps Python's lock. In the last case it prints its own stack"
        )
    # Where none is seen to wait, as on GPUs, those at the rarest place are the likely cause.
    busy = [rank for rank in states if not states[rank]["waits"]] or list(states)
    places: dict[str, list[int]] = {}
    for rank in busy:
        places.setdefault(states[rank]["stack"], []).append(rank)
    return "\n".join(
        f"Behind is {_named(some)}, on {states[some[0]]['host']}, {states[some[0]]['doing']}:\n"
        + stack.rstrip()
        for stack, some in sorted(places.items(), key=lambda place: len(place[1]))[:_MAX_STACKS]
    )


def _named(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" + (f" (and {len(ranks) - 1} more)" if len(ranks) > 1 else "")
