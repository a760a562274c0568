"""SIGTERM, SIGUSR1 and a first Ctrl-C ask a run to stop. It needs no torch."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rl_megatron._errors import QUEUE_AGAIN, Stopped

NOTICES = (signal.SIGTERM, signal.SIGUSR1)  # what a scheduler sends before it takes a node
STOPS = (*NOTICES, signal.SIGINT)

_received: list[int] = []
_reactions: list[Callable[[], object]] = []


def received() -> int | None:
    """The signal that has asked this process to stop, if any."""
    return _received[0] if _received else None


def stopped_by(number: int) -> Stopped:
    return Stopped(f"stopped by {signal.Signals(number).name}", number)


def raise_if_received() -> None:
    if (number := received()) is not None:
        raise stopped_by(number)


@contextmanager
def handling(numbers: tuple[int, ...], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread can take signals, and one that the caller ignores stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in numbers if is_main and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    earlier = {number: signal.signal(number, handler) for number in taken}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)


@contextmanager
def listening() -> Iterator[None]:
    """Note a signal, for the run to act on when it can. A second Ctrl-C ends it at once."""
    process = os.getpid()

    def note(number: int, _: Any) -> None:
        if os.getpid() != process:  # a reward's forked child, which must not outlive its timeout
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nrl-megatron: saving the last finished step; Ctrl-C again skips that\n")
        _received.append(number)
        for react in _reactions if len(_received) == 1 else ():
            react()

    try:
        with handling(STOPS, note):
            yield
    finally:
        _received.clear()


@contextmanager
def reacting(react: Callable[[], object]) -> Iterator[None]:
    """Have the first signal's handler call `react`, as long as the block lasts."""
    _reactions.append(react)
    try:
        yield
    finally:
        _reactions.remove(react)


@contextmanager
def ending_at_once() -> Iterator[None]:
    """Before a run begins it has nothing to save, but its job should still be queued again."""

    def end(number: int, _: Any) -> None:
        os.write(2, f"rl-megatron: {stopped_by(number)}; go on with --resume\n".encode())
        os._exit(QUEUE_AGAIN)

    with handling(NOTICES, end):
        yield
