"""A run outlives its terminal: a closed pipe, a hang-up, or a character that it cannot show."""

import io
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from rl_megatron._dist import signals


class _LossyStream:
    """Stands in for stdout or stderr, and drops what cannot be written."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._dropping():
            return self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            pass  # its reader is only slow
        except OSError:
            # Redirected for good, so that C code, children and Python's last flush are safe too.
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def terminal_optional() -> Iterator[None]:
    """Nothing that is printed inside the block, by us or by the user's code, can raise."""
    with ExitStack() as cleanup:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if isinstance(stream, _LossyStream):
                continue
            if isinstance(stream, io.TextIOWrapper):
                cleanup.callback(_on_encoding_errors, stream, stream.errors)
                _on_encoding_errors(stream, "backslashreplace")
            # Python has None for a stream that was closed before it started.
            lossy = _LossyStream(stream or cleanup.enter_context(open(os.devnull, "w")))
            cleanup.callback(setattr, sys, name, stream)
            cleanup.callback(lossy.flush)
            setattr(sys, name, lossy)
        is_fatal = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
        if is_fatal and signal.SIGHUP not in signals.notices():
            # As under nohup. Unlike a handler, this is inherited by the processes that we start.
            cleanup.enter_context(signals.handling((signal.SIGHUP,), signal.SIG_IGN))
        yield


def _on_encoding_errors(stream: io.TextIOWrapper, handler: str | None) -> None:
    with suppress(OSError, ValueError):  # it flushes first, and the stream may be closed
        stream.reconfigure(errors=handler)
