"""What Python tells a kernel, and running it on torch's threads."""

import ctypes
import struct
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor

from .._blocks import BLOCK_FIELDS
from .matrices import BFLOAT16, FLOAT16, WIDE
from .simd import I64, operation

_STORAGE = {
    torch.float32: WIDE,
    torch.float64: WIDE,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
}


def _fields(names: str, kind: Any = np.int64) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


# Strides are in bytes. An address is 0 where there is no such tensor.
_TENSOR = np.dtype(_fields("address token head storage"))
_JOB = np.dtype(
    [
        *_fields("next_task next_worker workers scratch scratch_bytes"),
        *_fields("scale", np.float64),
        *_fields("blocks block_count table page_size key_rows before after"),
        *_fields("groups members head_dim width most_rows stats progress"),
        *_fields("q k v out d_out dq dk dv", _TENSOR),
    ]
)
_BLOCK = np.dtype(_fields(" ".join(BLOCK_FIELDS), np.int32))
_PACKED = struct.Struct(f"5qd{_JOB.itemsize // 8 - 6}q")
_Words = ctypes.c_int64 * (_JOB.itemsize // 8)
ABSENT = (0, 0, 0, 0)
NEXT_TASK, NEXT_WORKER, _WORKERS = range(3)


def describe(x: Tensor) -> tuple[int, int, int, int]:
    if not x.data_ptr() and x.numel():
        raise TypeError(f"attention needs plain tensors, but a {type(x).__name__} has no memory")
    token, head, _ = x.stride()
    size = x.element_size()
    return x.data_ptr(), token * size, head * size, _STORAGE[x.dtype]


@operation(numba.from_dtype(_JOB))
def job_at(b: Any, pointer: Any) -> Any:
    return b.bitcast(pointer, _record_pointer(_JOB))


@operation(numba.from_dtype(_BLOCK))
def block_at(b: Any, blocks: Any, index: Any) -> Any:
    return b.inttoptr(b.add(blocks, b.mul(index, I64(_BLOCK.itemsize))), _record_pointer(_BLOCK))


def _record_pointer(dtype: np.dtype) -> Any:
    return numba.core.datamodel.default_manager[numba.from_dtype(dtype)].get_value_type()


def cached(compiler: Callable[..., Any], signature: Any, function: Any) -> Any:
    """Compiles `function`, and keeps the machine code on disk if numba has a folder for it."""
    # numba watches only the function's own file, so the others enter the cache through its name.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ = f"{function.__name__}_{zlib.crc32(sources):08x}"
    try:
        return compiler(signature, cache=True, error_model="numpy")(function)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        return compiler(signature, error_model="numpy")(function)


@cache
def compiled(kernel: Callable[[Any], None], wide: torch.dtype) -> Any:
    """`kernel` as a C function of a job, whose pointer's type is the one to compute in."""
    lane = types.float64 if wide == torch.float64 else types.float32
    function = cached(numba.cfunc, types.void(types.CPointer(lane)), kernel)
    call: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.address)
    call.owner = function
    return call


def pack(workers: int, *fields: float) -> Any:
    """A job for `workers` threads, as an array of int64. `fields` are those from `scratch` on."""
    return _Words.from_buffer_copy(_PACKED.pack(0, 0, workers, *fields))


def word_of(tensor: str) -> int:
    """Where a job has that tensor's address."""
    return _JOB.fields[tensor][1] // 8  # type: ignore[index]


def run(kernel: Any, job: Any) -> None:
    job[NEXT_TASK] = job[NEXT_WORKER] = 0
    workers = job[_WORKERS]
    if workers <= 1:
        kernel(job)
    elif (parallel := _openmp()) is not None:
        # A smaller team would make OpenMP end its other threads, so those just return.
        parallel(kernel, job, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(kernel, [job] * workers))


@cache
def _openmp() -> Any:
    """The start of a parallel region in torch's OpenMP, whose threads are already spinning."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.restype = None
    return start
