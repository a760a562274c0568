"""Interrupt code that keeps the main thread too long, leaving SIGALRM to that code's own use."""

import functools
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SIGNAL = signal.SIGVTALRM
_POLL_SECONDS = 0.1
_STUCK_SECONDS = 5

_log = logging.getLogger(__name__)

# When the call on the main thread is due, and what to say if it cannot be interrupted.
_call: tuple[float, str] | None = None


class Overdue(BaseException):
    """Not an `Exception`, so that the interrupted code does not catch it by habit."""


def run_within(seconds: float, function: Callable[[], T], complaint: str) -> T:
    """Call `function`, or raise `Overdue`. Only the main thread can be interrupted."""
    global _call
    if threading.current_thread() is not threading.main_thread():
        return function()
    _start_watching(os.getpid())
    deadline = time.monotonic() + seconds
    outer = _call
    try:
        _call = deadline, complaint
        # The watching thread cannot run while a regular expression holds the GIL. This timer can.
        signal.setitimer(signal.ITIMER_VIRTUAL, min(seconds, 1), _POLL_SECONDS)
        result = function()
    finally:
        _call = outer
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    if time.monotonic() > deadline:  # It caught the interruption, and made up a result.
        raise Overdue
    return result


def in_user_code() -> bool:
    """Whether the main thread is inside a reward, a tool or an environment.

    A signal's handler may then raise `asyncio.CancelledError` to end that call.
    """
    return _call is not None


@functools.cache
def _start_watching(process: int) -> None:
    """Once in each process, since a forked one does not inherit the thread."""
    signal.signal(_SIGNAL, _interrupt)
    threading.Thread(target=_watch, name="rl-envs watchdog", daemon=True).start()


def _interrupt(*_: object) -> None:
    if _call is not None and time.monotonic() > _call[0]:
        raise Overdue


def _watch() -> None:
    main = threading.main_thread().ident or 0
    reported = None
    while True:
        time.sleep(_POLL_SECONDS)
        call = _call
        if call is not None and (late := time.monotonic() - call[0]) > 0:
            signal.pthread_kill(main, _SIGNAL)
            if late > _STUCK_SECONDS and call is not reported:
                _log.error("%s, and cannot be interrupted", call[1])
                reported = call
