"""A process that compiles kernels on another core. It needs no torch, so it can start first."""

import atexit
import contextlib
import os
import subprocess
import sys
from pathlib import Path

_PROGRAM = Path(__file__).with_name("compile_ahead.py")
_MARK = "rl-megatron-has-run"
_processes: list[subprocess.Popen[bytes]] = []


def start() -> None:
    """Whichever process comes to a kernel first compiles it, and the other loads it."""
    if _processes or len(os.sched_getaffinity(0)) < 2 or _cache_folder() is None:
        return
    nowhere = subprocess.DEVNULL
    # Nothing depends on it: this process compiles whatever it leaves undone.
    with contextlib.suppress(OSError):
        command = [sys.executable, "-P", str(_PROGRAM)]
        _processes.append(subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere))


def start_if_first_run() -> None:
    """Before this process's imports, which take as long as the slowest kernels."""
    if "torch" in sys.modules or (folder := _cache_folder()) is None:
        return
    # Looking for kernels would not do: a run on a GPU may never cache one.
    with contextlib.suppress(OSError):
        (folder / _MARK).touch(exist_ok=False)
        start()


def _cache_folder() -> Path | None:
    """The first of numba's places for our kernels that can be written. numba is slow to import."""
    named = os.environ.get("NUMBA_CACHE_DIR")
    of_user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    usual = [_PROGRAM.with_name("__pycache__"), Path(of_user, "numba")]
    for place in [Path(named), *usual] if named else usual:
        with contextlib.suppress(OSError):
            place.mkdir(parents=True, exist_ok=True)
            if os.access(place, os.W_OK):
                return place
    return None


@atexit.register
def end() -> None:
    while _processes:
        with _processes.pop() as process:
            process.kill()
