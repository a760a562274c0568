"""The fork server. It imports slow modules once, and never runs a test's code itself."""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection

from rl_testing._job import Context


def serve(control_fd: int, parent_pid: int) -> None:
    """Answer requests until the parent closes the connection or ends."""
    control = Connection(control_fd)
    with contextlib.suppress(EOFError, ConnectionError):
        while os.getppid() == parent_pid:
            if not control.poll(1):
                continue
            request = control.recv()
            if request is None:
                _fork_supervisor(control)
            else:
                control.send(_import_modules(*request))
    os._exit(0)


def _import_modules(names: tuple[str, ...], context: Context) -> str | None:
    sys.path[:] = context.path
    os.chdir(context.cwd)
    importlib.invalidate_caches()
    try:
        for name in names:
            importlib.import_module(name)
    except BaseException:
        return traceback.format_exc()
    sys.stdout.flush()
    # A collection in a rank would otherwise touch, and so copy, every page of the server's heap.
    gc.freeze()
    return None


def _fork_supervisor(control: Connection) -> None:
    from rl_testing._supervisor import supervise

    with socket.socket(fileno=os.dup(control.fileno())) as channel:
        _, (caller_fd,), _, _ = socket.recv_fds(channel, 1, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps supervisors.
    if os.fork() == 0:
        try:
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            supervise(Connection(caller_fd))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(caller_fd)
