"""A kernel's arguments as one record in memory, since OpenMP hands a thread only one address."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor

from .._blocks import BLOCK_FIELDS
from .._runtime import jit, threads
from .._runtime.llvm import DTYPE_CODES, I64, operation


def _fields(names: str, kind: Any = np.int64) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


# Strides are in bytes. An address is 0 where there is no such tensor.
_TENSOR = np.dtype(_fields("address token head dtype dim"))
_TENSOR_NAMES = "q k v out sinks d_out dq dk dv d_sinks"
TENSORS = len(_TENSOR_NAMES.split())
_JOB = np.dtype(
    [
        *_fields("next_task next_worker finished workers areas scratch scratch_bytes"),
        *_fields("scale", np.float64),
        *_fields("blocks block_count table page_size page_rows key_rows before after"),
        *_fields("groups members most_rows direct_rows stats progress"),
        *_fields(_TENSOR_NAMES, _TENSOR),
    ]
)
_BLOCK = np.dtype(_fields(" ".join(BLOCK_FIELDS), np.int32))
_PACKED = struct.Struct(f"7qd{_JOB.itemsize // 8 - 8}q")
_Words = ctypes.c_int64 * (_JOB.itemsize // 8)
ABSENT = (0, 0, 0, 0, 0)
NEXT_TASK, NEXT_WORKER, FINISHED, _WORKERS = range(4)


def describe(x: Tensor) -> tuple[int, ...]:
    if not x.data_ptr() and x.numel():
        raise TypeError(f"attention needs plain tensors, but a {type(x).__name__} has no memory")
    token, head, _ = x.stride()
    size = x.element_size()
    return x.data_ptr(), token * size, head * size, DTYPE_CODES[x.dtype], x.shape[2]


@operation(numba.from_dtype(_JOB))
def job_at(b: Any, pointer: Any) -> Any:
    return b.bitcast(pointer, _record_pointer(_JOB))


@operation(numba.from_dtype(_BLOCK))
def block_at(b: Any, blocks: Any, index: Any) -> Any:
    return b.inttoptr(b.add(blocks, b.mul(index, I64(_BLOCK.itemsize))), _record_pointer(_BLOCK))


def _record_pointer(dtype: np.dtype) -> Any:
    return numba.core.datamodel.default_manager[numba.from_dtype(dtype)].get_value_type()


@cache
def compiled(kernel: Callable[[Any], None], wide: torch.dtype) -> Any:
    """`kernel` as a C function of a job, whose pointer's type is the one to compute in."""
    lane = types.float64 if wide == torch.float64 else types.float32
    return jit.native_kernel(kernel, types.CPointer(lane))


def pack(workers: int, *fields: float) -> Any:
    """A job for `workers` threads, as an array of int64. `fields` are those from `areas` on."""
    return _Words.from_buffer_copy(_PACKED.pack(0, 0, 0, workers, *fields))


def word_of(tensor: str) -> int:
    """Where a job has that tensor's address."""
    return _JOB.fields[tensor][1] // 8  # type: ignore[index]


def run(kernel: Any, job: Any, keep: object) -> None:
    # A decoding step runs one job for every layer, so the counters start again.
    job[NEXT_TASK] = job[NEXT_WORKER] = job[FINISHED] = 0
    threads.run(kernel, job, job[_WORKERS], keep)
