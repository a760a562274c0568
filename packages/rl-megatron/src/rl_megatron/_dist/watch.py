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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from rl_megatron._dist import signals
from rl_megatron._dist.agree import RankError, meetings, on_first_rank
from rl_megatron._dist.world import TIMEOUT_VARIABLE, group_timeout

# Shares of the timeout. NCCL aborts the process when that is up, so the verdict must come sooner.
_SUSPECT_AFTER, _LISTEN_FOR = 0.7, 0.15
_MOST_STACKS, _FRAMES = 3, 25
_WAITS = re.compile(r"\.wait\(|\.synchronize\(|\bdist\.(?!get_)\w+\(")
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)

_log = logging.getLogger(__name__)
_activity = ["starting"]


def now_doing(activity: str) -> None:
    """Name what this rank is busy with, such as "sampling for step 3"."""
    _activity[0] = activity


@contextmanager
def watched() -> Iterator[None]:
    """All ranks enter it. A time-out inside then names the ranks that were behind."""
    now_doing("loading the model")
    if dist.get_world_size() == 1:
        yield
        return
    watch = _Watch(on_first_rank(lambda: uuid.uuid4().hex))
    watch.start()
    try:
        yield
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


class _Watch(threading.Thread):
    def __init__(self, name: str) -> None:
        super().__init__(name="rl-megatron watch", daemon=True)
        store = dist.distributed_c10d._get_default_store()  # noqa: SLF001 (no public way)
        self._store = dist.PrefixStore(f"rl-megatron/{name}", store)
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._watched, self._timeout = threading.get_ident(), group_timeout().total_seconds()
        self.has_ended, self.verdict = threading.Event(), (-1, "")

    def run(self) -> None:
        met, since, rounds, has_relayed = meetings(), time.monotonic(), 0, False
        with suppress(RuntimeError):  # the store goes with its host
            while not self.has_ended.wait(min(0.5, self._timeout / 40)):
                # If this thread cannot run, as under a call that keeps the GIL, C prints the stack.
                faulthandler.dump_traceback_later(_SUSPECT_AFTER * self._timeout, file=2)
                has_relayed = has_relayed or self._relay_signal()
                if met != meetings():
                    met, since, rounds = meetings(), time.monotonic(), 0
                elif time.monotonic() - since > (rounds + 1) * _SUSPECT_AFTER * self._timeout:
                    rounds += 1
                    self._confer(met, rounds, time.monotonic() - since)
        faulthandler.cancel_dump_traceback_later()
        del self._store

    def _relay_signal(self) -> bool:
        if number := signals.delivered():
            self._store.set("stop", str(signal.SIGUSR1 if number == signal.SIGINT else number))
        elif self._store.check(["stop"]):
            number = int(self._store.get("stop"))
            if callable(signal.getsignal(number)):
                signal.pthread_kill(self._watched, number)
        return bool(number)

    def _confer(self, met: int, turn: int, seconds: float) -> None:
        stack = traceback.extract_stack(sys._current_frames()[self._watched])  # noqa: SLF001
        own = {
            "host": socket.gethostname(),
            "doing": _activity[0],
            "waits": bool(_WAITS.search(stack[-1].line or "")),
            "stack": "".join(traceback.format_list(stack[-_FRAMES:])),
        }
        keys = [f"{met}/{turn}/{rank}" for rank in range(self._ranks)]
        self._store.set(keys[self._rank], json.dumps(own))
        deadline = time.monotonic() + min(30, _LISTEN_FOR * self._timeout)
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        states = {
            rank: json.loads(self._store.get(key))
            for rank, key in enumerate(keys)
            if self._store.check([key])
        }
        self.verdict = met, _verdict(states, self._ranks)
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
        for stack, some in sorted(places.items(), key=lambda place: len(place[1]))[:_MOST_STACKS]
    )


def _named(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" + (f" (and {len(ranks) - 1} more)" if len(ranks) > 1 else "")
