"""Starts the caller's one fork server, and asks it for a supervisor at each launch.

`multiprocessing`'s fork server cannot do this job: it fixes its imports and its environment when it
starts, and cannot tell when they no longer suit a launch.
"""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection, Pipe

import psutil

from rl_testing._job import ProcessContext

_BOOT = (
    "import sys; fd, parent, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from rl_testing._fork_server import serve; serve(int(fd), int(parent))"
)
_ALWAYS_LOADED = ("torch", "pytest", "rl_testing._supervisor")
_IMPORT_SECONDS = 600
_EXIT_SECONDS = 2
# Read once by the interpreter or by native libraries, where the server cannot see the read.
_STARTUP_PREFIXES = (
    *("LD_", "DYLD_", "GLIBC_", "MALLOC_", "PYTHON", "LC_", "LANG", "TZ"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ATEN_", "TORCH_", "PYTORCH_"),
)
# The caller's sys.path supersedes the first; pytest changes the others from test to test.
_IRRELEVANT_PREFIXES = ("PYTHONPATH", "PYTEST_")


def _locate(modules: tuple[str, ...], context: ProcessContext) -> dict[str, object]:
    """Find each module's file, since two tests may put different modules under one name."""
    found: dict[str, object] = dict.fromkeys(modules)
    for name in set(modules) - set(_ALWAYS_LOADED):
        spec = PathFinder.find_spec(name.partition(".")[0], context.path)
        found[name] = spec and spec.origin
    return found


class _ForkServer:
    def __init__(self, context: ProcessContext) -> None:
        self.modules: dict[str, object] = {}
        self.environ = context.environ
        self.suitable_values: dict[str, set[str | None]] = {}
        self.control, remote = Pipe()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        with remote:
            fd = remote.fileno()
            self.process = subprocess.Popen(
                # Unbuffered, so that a rank that is killed loses none of its output.
                [sys.executable, *flags, "-uc", _BOOT, str(fd), str(os.getpid()), *context.path],
                env=context.environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[fd],
                # Ctrl-C goes to the caller, which decides what stops. A session of its own would
                # also take the ranks out of the caller's share of the processor.
                process_group=0,
            )

    def can_serve(self, modules: dict[str, object], environ: dict[str, str]) -> bool:
        """Whether all that it imported is still wanted, and saw the same environment variables."""
        changed = {name for name, _ in self.environ.items() ^ environ.items()}
        stale = {name for name in changed if name.startswith(_STARTUP_PREFIXES)}
        stale |= {name for name, ok in self.suitable_values.items() if environ.get(name) not in ok}
        return (
            self.process.poll() is None
            and self.modules.items() <= modules.items()
            and all(name.startswith(_IRRELEVANT_PREFIXES) for name in stale)
        )

    def load(self, modules: dict[str, object], context: ProcessContext) -> None:
        if modules == self.modules:
            return
        names = ", ".join(modules)
        self.control.send((tuple(modules), context))
        if not self.control.poll(_IMPORT_SECONDS):
            raise ImportError(f"the fork server did not import {names} in {_IMPORT_SECONDS} s")
        try:
            reply = self.control.recv()
        except (EOFError, ConnectionError):
            reply = f"it ended with status {self.process.wait()}"
        if isinstance(reply, str):
            raise ImportError(f"the fork server could not import {names}:\n{reply}")
        self.modules = modules
        self.suitable_values |= reply

    def fork_supervisor(self) -> tuple[Connection, int]:
        local, remote = Pipe()
        with remote, _as_socket(self.control) as channel:
            self.control.send(None)
            # The supervisor inherits this end, so the server takes no part in the launch.
            socket.send_fds(channel, [b"."], [remote.fileno()])
        return local, local.recv()

    def stop(self, grace_seconds: float) -> None:
        _disconnect(self.control)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_seconds)
        self.process.kill()
        self.process.wait()


def _as_socket(connection: Connection) -> socket.socket:
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.setblocking(True)  # `socket.setdefaulttimeout` would change the shared descriptor.
    return channel


def _disconnect(connection: Connection) -> None:
    # Closing is not enough: a fork of this process may hold a copy of the descriptor.
    with connection, contextlib.suppress(OSError), _as_socket(connection) as channel:
        channel.shutdown(socket.SHUT_RDWR)


_lock = threading.Lock()
_server: _ForkServer | None = None


@contextlib.contextmanager
def new_supervisor(preload: tuple[str, ...], context: ProcessContext) -> Iterator[Connection]:
    """Connect to a process that has imported `preload`. It and its ranks end with the block."""
    global _server
    modules = _locate(_ALWAYS_LOADED + preload, context)
    with _lock:
        try:
            if _server is None or not _server.can_serve(modules, context.environ):
                _stop_server()
                _server = _ForkServer(context)
            _server.load(modules, context)
            connection, pid = _server.fork_supervisor()
        except BaseException:
            _stop_server(grace_seconds=0)
            raise
    try:
        yield connection
    finally:
        _disconnect(connection)
        # It is the server's child and not ours, so we cannot wait for it and must poll.
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.001)


@atexit.register
def _stop_server(grace_seconds: float = _EXIT_SECONDS) -> None:
    global _server
    if _server is not None:
        server, _server = _server, None
        server.stop(grace_seconds)


def _forget_server() -> None:
    """Make a fork of the caller start its own server. The parent's lock may be held."""
    global _lock, _server
    _lock = threading.Lock()
    _server = None


os.register_at_fork(after_in_child=_forget_server)
