"""Running a list of native calls in one parallel region."""

import ctypes
import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir

from rl_ppo_fused._runtime import jit, llvm, threads
from rl_ppo_fused._runtime.llvm import I8, I32, I64, operation
from rl_ppo_fused._runtime.memory import get_int

# A call in memory: these words, alone in a cache line, and then its job. A size of 0 ends the list.
_BYTES, _FUNCTION, _WANTED, _ENTERED, _LEFT = range(5)
_LINE = 64
# Looks at a counter before a waiting thread starts to give up its core between them.
_SPINS = 4096


class NativeCall(NamedTuple):
    """What `threads.run` was given, with the job as it was before the kernel started."""

    function: Any
    job: bytes
    wanted: int
    keep: object = None


class CallList:
    """Calls that run one after another, with no Python and no start of threads between them."""

    def __init__(self, calls: Sequence[NativeCall]) -> None:
        self.calls = calls
        records = []
        for call in calls:
            size = _LINE + len(call.job) + -len(call.job) % _LINE
            address = ctypes.cast(call.function, ctypes.c_void_p).value
            words = np.array([size, address, max(call.wanted, 1)], np.int64)
            records.append((words.tobytes().ljust(_LINE, b"\0") + call.job).ljust(size, b"\0"))
        self._unstarted = np.frombuffer(b"".join(records) + bytes(_LINE), np.uint8)
        memory = np.empty(len(self._unstarted) + _LINE, np.uint8)
        self._running = memory[-memory.ctypes.data % _LINE :][: len(self._unstarted)]
        self._address = self._running.ctypes.data
        self._wanted = max(call.wanted for call in calls)

    def __call__(self) -> None:
        self._running[:] = self._unstarted  # which resets every counter
        threads.run(_run_calls, self._address, self._wanted)


@operation(numba.int64)
def _count(b: Any, call: Any, word: Any) -> Any:
    """Add 1, and return what was there. A thread that sees it also sees this one's results."""
    return b.atomic_rmw("add", b.gep(llvm.pointer(b, call, I64), [word]), I64(1), "acq_rel")


@operation(numba.int64)
def _look(b: Any, call: Any, word: Any) -> Any:
    return b.load_atomic(b.gep(llvm.pointer(b, call, I64), [word]), "acquire", 8)


@operation()
def _start(b: Any, function: Any, job: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer()])
    b.call(b.inttoptr(function, signature.as_pointer()), [llvm.pointer(b, job, I8)])


@operation()
def _pause(b: Any) -> None:
    if platform.machine() == "x86_64":
        llvm.call(b, "llvm.x86.sse2.pause", ir.VoidType())


@operation()
def _give_way(b: Any) -> None:
    llvm.call(b, "sched_yield", I32)


@jit.native_kernel
def _run_calls(call: int) -> None:
    """Each thread walks the whole list, and waits only for those that have entered its call.

    A kernel returns once it finds no task left. So a call is complete when some have entered and
    all of those have left, and a thread that the system has put aside holds up nobody.
    """
    while get_int(call, _BYTES):
        wanted = get_int(call, _WANTED)
        if _count(call, _ENTERED) < wanted:
            _start(get_int(call, _FUNCTION), call + _LINE)
            _count(call, _LEFT)
        spins = 0
        # In this order: one that entered and left between the two looks must not hide another.
        while _look(call, _LEFT) < min(_look(call, _ENTERED), wanted):
            spins += 1
            if spins < _SPINS:
                _pause()
            else:
                _give_way()
        call += get_int(call, _BYTES)
