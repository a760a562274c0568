"""While kernels are being compiled: telling the user, timing it, and using a second core."""

import contextlib
import functools
import sys
import threading
import time
from typing import Any

import torch.distributed as dist
from numba.core import event
from tqdm import tqdm

from rl_megatron._dist import second_compiler
from rl_megatron._dist.startup import collecting_rarely

_NOTICE = "compiling kernels for this processor; later runs load them from a cache"


class _Clock(event.Listener):
    """Runs while any thread has numba's lock or waits for it, to compile or to load."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._lock = threading.Lock()
        self._depth = 0  # numba takes its lock again for each helper
        self._began = 0.0
        self._meanwhile = contextlib.ExitStack()

    def on_start(self, _: Any) -> None:
        with self._lock:
            if not self._depth:
                self._began = time.perf_counter()
                self._meanwhile.enter_context(collecting_rarely())
            self._depth += 1

    def on_end(self, _: Any) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self.seconds += time.perf_counter() - self._began
                self._meanwhile.close()


class _Notice(event.Listener):
    """Hears of the compiler's passes, which loading from the cache has none of."""

    is_given = False

    def on_start(self, _: Any) -> None:
        if not self.is_given:
            self.is_given = True
            if not dist.is_initialized() or dist.get_rank() == 0:
                tqdm.write(_NOTICE, sys.stderr)
                # If the very first kernel is missing, the others probably are too.
                if not _clock.seconds:
                    second_compiler.start()

    def on_end(self, _: Any) -> None:
        return None


_clock = _Clock()


@functools.cache
def watch_compiler() -> None:
    event.register("numba:compiler_lock", _clock)
    event.register("numba:run_pass", _Notice())


def compile_seconds() -> float:
    """How long this process has compiled and loaded kernels since `watch_compiler`."""
    return _clock.seconds
