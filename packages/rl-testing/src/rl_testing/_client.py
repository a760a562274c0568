"""The caller's handle on its one fork server."""

import atexit
import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe

from rl_testing._job import Context

_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; from rl_testing._server import serve; "
    "serve(int(sys.argv[1]), int(sys.argv[2]))"
)
_ALWAYS_LOADED = ("torch", "pytest", "rl_testing._supervisor")


class _Server:
    def __init__(self, context: Context) -> None:
        self.modules: tuple[str, ...] = ()
        self.control, remote = Pipe()
        with remote:
            fd = remote.fileno()
            # Its own session keeps a terminal's Ctrl-C away: the caller decides what stops.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(fd), str(os.getpid()), *context.path],
                env=context.environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[fd],
                start_new_session=True,
            )

    def can_serve(self, modules: tuple[str, ...]) -> bool:
        # An import cannot be undone, so a server that holds more than was asked for is no use.
        return self.process.poll() is None and set(self.modules) <= set(modules)

    def load(self, modules: tuple[str, ...], context: Context) -> None:
        if set(modules) == set(self.modules):
            return
        self.control.send((modules, context))
        if error := self.control.recv():
            raise ImportError(f"the fork server could not preload its modules:\n{error}")
        self.modules = modules

    def fork_supervisor(self) -> Connection:
        local, remote = Pipe()
        with remote, socket.socket(fileno=os.dup(self.control.fileno())) as channel:
            self.control.send(None)
            socket.send_fds(channel, [b"."], [remote.fileno()])
        return local

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.control.close()


_lock = threading.Lock()
_server: _Server | None = None


def connect(preload: tuple[str, ...], context: Context) -> Connection:
    """Return a connection to a new supervisor that has imported `preload`."""
    global _server
    modules = _ALWAYS_LOADED + preload
    with _lock:
        try:
            if _server is None or not _server.can_serve(modules):
                _stop_server()
                _server = _Server(context)
            _server.load(modules, context)
            return _server.fork_supervisor()
        except BaseException:
            _stop_server()
            raise


@atexit.register
def _stop_server() -> None:
    global _server
    if _server is not None:
        _server.stop()
        _server = None


def _forget_server() -> None:
    global _lock, _server
    _lock, _server = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_server)
