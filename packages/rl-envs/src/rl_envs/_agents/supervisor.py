"""Run a command, and end every process that it started when it, or its parent, is over.

This is a script, run as `python -I -S supervisor.py PARENT_PID COMMAND...`. Killing a process group
would miss the children that start sessions of their own, as agents' shell tools do. It would also
leave them all running if the trainer were killed.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Sequence

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def supervised(command: Sequence[str]) -> list[str]:
    """The command line that runs `command` under this script. SIGTERM ends it all.

    So does the end of the thread that starts it, which is how Linux knows a parent.
    """
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]


def main(parent: int, command: list[str]) -> int:
    awaited = {signal.SIGTERM, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become this process's children.
    prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    if os.getppid() != parent:
        return 1
    try:
        child = os.posix_spawnp(
            command[0], command, os.environ, setpgroup=0, setsigmask=(), setsigdef=[signal.SIGPIPE]
        )
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    try:
        while signal.sigwait(awaited) == signal.SIGCHLD:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    code = os.waitstatus_to_exitcode(ended[1])
                    return code if code >= 0 else 128 - code
        return 128 + signal.SIGTERM
    finally:
        _end_children()


def _end_children() -> None:
    """A generation at a time, since each one that ends hands its own children to this process."""
    try:
        while True:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # Raises if none is left.
            children = [int(name) for name in os.listdir("/proc") if _is_child(name)]
            for child in children:
                os.kill(child, signal.SIGKILL)
            for child in children:
                os.waitpid(child, 0)
    except (ChildProcessError, PermissionError):
        return


def _is_child(name: str) -> bool:
    try:
        with open(f"/proc/{int(name)}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1]) == os.getpid()
    except (OSError, ValueError, IndexError):
        return False


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
