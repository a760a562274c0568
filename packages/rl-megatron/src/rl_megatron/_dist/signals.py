"""SIGTERM, SIGUSR1 and a first Ctrl-C ask a run to stop. It needs no torch."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from rl_megatron._dist import torchrun
from rl_megatron._errors import QUEUE_AGAIN, Stopped

_received: list[int] = []
_reactions: list[Callable[[], object]] = []
_replaced: list[dict[int, Any]] = []  # the handlers from before each `handling`
_wakeups: list[int] = []  # the pipe that gets each signal's number at once


def notices() -> tuple[int, ...]:
    """What a scheduler sends before it takes a node.

    torchrun passes on a hang-up and kills its ranks 30 s later, so there that is a notice too.
    """
    hang_up = (signal.SIGHUP,) if torchrun.is_under_torchrun() else ()
    return signal.SIGTERM, signal.SIGUSR1, *hang_up


def received() -> int | None:
    """The signal that has asked this process to stop, if any."""
    return _received[0] if _received else None


def stopped_by(number: int) -> Stopped:
    return Stopped(f"stopped by {signal.Signals(number).name}", number)


def raise_if_received() -> None:
    if (number := received()) is not None:
        raise stopped_by(number)


def delivered() -> int | None:
    """As `received`, for another thread: no handler runs while the main one waits for a rank."""
    stops = (*notices(), signal.SIGINT)
    with suppress(OSError, IndexError):
        return next((n for n in os.read(_wakeups[-1], 4096) if n in stops), received())
    return received()


@contextmanager
def handling(numbers: tuple[int, ...], handler: Any) -> Iterator[None]:
    """Only the main thread can take signals, and one that the caller ignores stays ignored."""
    if not _is_main():
        yield
        return
    taken = [n for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    _replaced.append({number: signal.signal(number, handler) for number in taken})
    try:
        yield
    finally:
        _put_back()


@contextmanager
def listening() -> Iterator[None]:
    """Note a signal, for the run to act on when it can. A second Ctrl-C ends it at once."""

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        if number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            _tell("\nrl-megatron: saving the last finished step; Ctrl-C again skips that")
        _received.append(number)
        for react in _reactions if len(_received) == 1 else ():
            react()

    with ExitStack() as cleanup:
        cleanup.callback(_received.clear)
        if _is_main():
            source, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            for end in (source, sink):
                cleanup.callback(os.close, end)
            _wakeups.append(source)
            cleanup.callback(_wakeups.clear)
            cleanup.callback(
                signal.set_wakeup_fd, signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
            )
        cleanup.enter_context(handling((*notices(), signal.SIGINT), note))
        yield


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
        _tell(f"rl-megatron: {stopped_by(number)}; go on with --resume")
        # SIGTERM may be torchrun's own, after another rank's death, and then a restart is wanted.
        if number != signal.SIGTERM or torchrun.has_all_ranks():
            torchrun.remember_stop(number)
        os._exit(QUEUE_AGAIN)

    with handling(notices(), end):
        yield


def refuse_restart() -> None:
    """Raise `Stopped` again if torchrun has restarted a job that a signal had stopped."""
    if number := torchrun.earlier_stop():
        torchrun.remember_stop(number)
        raise Stopped(f"{stopped_by(number)} before torchrun's restart, so it stays stopped")


def _tell(line: str) -> None:
    """For a handler, which may have interrupted a write to `sys.stderr`."""
    with suppress(OSError):
        os.write(2, f"{line}\n".encode())


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _put_back() -> None:
    for number, handler in _replaced.pop().items() if _replaced else ():
        signal.signal(number, handler)


def _forget_in_child() -> None:
    """A reward's forked process ends on SIGTERM as usual, and that stops no run."""
    if _wakeups:
        signal.set_wakeup_fd(-1)
    while _replaced:
        _replaced[-1].pop(signal.SIGHUP, None)  # but it must outlive the terminal, as the run does
        _put_back()


os.register_at_fork(after_in_child=_forget_in_child)
