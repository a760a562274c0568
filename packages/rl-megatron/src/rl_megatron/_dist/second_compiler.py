"""A process that compiles kernels on another core. It needs no torch, so it can start first."""

import atexit
import contextlib
import os
import subprocess
import sys
from pathlib import Path

_PROGRAM = Path(__file__).with_name("compile_ahead.py")
_processes: list[subprocess.Popen[bytes]] = []


def start() -> None:
    """Whichever process comes to a kernel first compiles it, and the other loads it."""
    if _processes or len(os.sched_getaffinity(0)) < 2:
        return
    nowhere = subprocess.DEVNULL
    # Nothing depends on it: this process compiles whatever it leaves undone.
    with contextlib.suppress(OSError):
        command = [sys.executable, "-P", str(_PROGRAM)]
        _processes.append(subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere))


def start_if_first_run() -> None:
    """Before this process's imports, which take as long as the slowest kernels."""
    if "torch" not in sys.modules and not any(any(x.rglob("*.nbc")) for x in _cache_folders()):
        start()


def _cache_folders() -> list[Path]:
    """Where numba may keep our kernels. Asking it would mean importing it."""
    if named := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(named)]
    of_user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [_PROGRAM.parents[1] / "_model", Path(of_user, "numba")]


@atexit.register
def end() -> None:
    while _processes:
        with _processes.pop() as process:
            process.kill()
