"""Running a kernel on torch's own threads.

Those spin for a while after each torch operation, so a second pool, such as numba's, would have to
fight them for the cores.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

NativeFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# GNU OpenMP's start of a parallel region, which the Intel and LLVM runtimes export too. Asking
# torch's own library for it finds the runtime that torch was linked with.
_parallel: Any = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _parallel is not None:
    _parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _parallel.restype = None


def recorder() -> Any:
    """The dispatch mode that is recording this thread's calls in order to repeat them, or None.

    It lies on torch's stack of modes, since that is all that the copies of this file share.
    """
    if not torch._C._len_torch_dispatch_stack():
        return None
    modes = _get_current_dispatch_mode_stack()
    return next((mode for mode in modes if hasattr(mode, "record_kernel")), None)


def run(function: Any, job: Any, wanted: int, keep: object = None) -> None:
    """Call the `NativeFunction` with the address `job` on several threads at once, and wait.

    `wanted` is how many threads the work can keep busy. Any number up to `torch.get_num_threads()`
    may come, so each must claim tasks from a shared counter until none is left. One that gets no
    task may write nothing but counters, as the next kernel may have begun.

    A call can be recorded if `job` is a ctypes array that holds all of its counters. Any address
    in it must point into a tensor, or into what `keep` keeps alive.
    """
    if (mode := recorder()) is not None:
        mode.record_kernel(function, job, wanted, keep)
    if wanted <= 1:
        function(job)
    elif _parallel is not None:
        # Always the whole team: OpenMP would end the other threads, and later start them again.
        _parallel(function, job, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(wanted) as pool:
            list(pool.map(function, [job] * wanted))
