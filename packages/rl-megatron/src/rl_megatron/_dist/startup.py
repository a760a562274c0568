"""Keeping Python's garbage collector out of a command's start."""

import atexit
import contextlib
import functools
import gc
from collections.abc import Iterator

# Allocations between two of Python's searches for cycles. The imports make about this many objects.
_RARELY = 1_000_000
_usual_thresholds: list[tuple[int, int, int]] = []


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Lasts at most until `imports_are_done`.

    Python would search the growing heap for cycles again and again, for a fifth of the start.
    """
    depth = len(_usual_thresholds)
    _usual_thresholds.append(gc.get_threshold())
    gc.set_threshold(_RARELY)
    try:
        yield
    finally:
        if len(_usual_thresholds) > depth:
            gc.set_threshold(*_usual_thresholds.pop())


def imports_are_done() -> None:
    """Go back to the usual searches, without what is here now: nearly all of it stays anyway."""
    if _usual_thresholds:
        _freeze_once()
        gc.set_threshold(*_usual_thresholds[0])
        _usual_thresholds.clear()


@functools.cache
def _freeze_once() -> None:
    gc.freeze()
    # Or Triton 3.9 ends the process with a long list of the objects that it takes for leaked.
    atexit.register(gc.unfreeze)
