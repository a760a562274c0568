"""The fork server. It imports slow modules once, and never runs a test's code itself."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection

import psutil

from rl_testing._job import ProcessContext

# Makes `torch.cuda.is_available()` leave the driver alone, so that forks can still use it.
_FORK_SAFE_CUDA = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_LAUNCHES_BEFORE_HUGE_PAGES = 3  # Moving there costs what a few launches save.
_HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25


def serve(control_fd: int, parent_pid: int) -> None:
    """Answer requests until the parent closes the connection or ends."""
    control = Connection(control_fd)
    os.set_inheritable(control_fd, False)
    set_by_imports: dict[str, str] = {}
    launches = 0  # Since the last import.
    with contextlib.suppress(EOFError, ConnectionError):
        while os.getppid() == parent_pid:
            if not control.poll(1):
                continue
            request = control.recv()
            if request is None:  # A launch. Any other request is for imports.
                _fork_supervisor(control, set_by_imports)
                launches += 1
                if launches == _LAUNCHES_BEFORE_HUGE_PAGES:
                    _move_heap_to_huge_pages()
            else:
                launches = 0
                names, context = request
                control.send(_import_modules(names, context, set_by_imports))
    atexit._run_exitfuncs()
    os._exit(0)  # Tearing torch down would keep the parent waiting.


def _import_modules(
    names: tuple[str, ...], context: ProcessContext, set_by_imports: dict[str, str]
) -> dict[str, set[str | None]] | str:
    """Import the modules, and return the values that suit each variable they used, or an error."""
    sys.path[:] = context.path
    os.chdir(context.cwd)
    importlib.invalidate_caches()
    before = _FORK_SAFE_CUDA | context.environ | set_by_imports
    os.environ.clear()
    os.environ.update(before)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An import may run a program and wait for it.
    gc.disable()  # Imports leave little garbage, and looking for it is a tenth of their time.
    try:
        with _record_environment_reads() as read:
            for name in names:
                importlib.import_module(name)
    except BaseException:
        return traceback.format_exc()
    if sys.modules["torch"].cuda.is_initialized():
        return "an import started CUDA, which a forked rank could then not use"
    changed = dict(os.environ.items() - before.items())
    set_by_imports.update(changed)
    # A collection in a rank would otherwise touch, and so copy, every page of the server's heap.
    gc.freeze()
    gc.enable()
    return {
        name: {context.environ.get(name), changed.get(name, context.environ.get(name))}
        for name in read | changed.keys()
    }


@contextlib.contextmanager
def _record_environment_reads() -> Iterator[set[str]]:
    read: set[str] = set()
    plain = type(os.environ)

    class Recording(plain):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: str) -> str:
            # torch walks over the whole environment, which makes no variable matter.
            if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):
                read.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Recording
    try:
        yield read
    finally:
        os.environ.__class__ = plain


def _move_heap_to_huge_pages() -> None:
    """Make forks cheaper: most of their time goes to copying and freeing page tables.

    A kernel that cannot do it, as before Linux 6.1, refuses the call and changes nothing.
    """
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    for region in psutil.Process().memory_maps(grouped=False):
        is_dense = region.anonymous >= max(region.size // 2, _HUGE_PAGE_BYTES)
        if is_dense and region.path in ("[heap]", "[anon]"):
            start = int(region.addr.partition("-")[0], 16)
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(region.size), _MADV_COLLAPSE)


def _fork_supervisor(control: Connection, set_by_imports: dict[str, str]) -> None:
    from rl_testing._supervisor import supervise

    with socket.socket(fileno=os.dup(control.fileno())) as channel:
        channel.setblocking(True)
        _, (caller_fd,), _, _ = socket.recv_fds(channel, 1, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps supervisors.
    if os.fork() == 0:
        try:
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            supervise(Connection(caller_fd), set_by_imports)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(caller_fd)
