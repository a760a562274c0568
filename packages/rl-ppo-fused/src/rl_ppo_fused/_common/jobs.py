"""Handing a CPU kernel its work, and the buffer in which it does that."""

import ctypes
import struct
from typing import Any

import torch
from numba import int64
from numba.core import cgutils
from torch import Tensor

from .._runtime import threads
from .._runtime.llvm import DTYPE_CODES, I8, I64, operation

BLOCK = 1024
_ELEMENTS_PER_THREAD = 1 << 16


@operation(int64)
def block_buffer(b: Any) -> Any:
    """The address of room for a block of float32, on the stack of the function that calls this."""
    buffer = cgutils.alloca_once(b, I8, size=4 * BLOCK)
    buffer.align = 64
    return b.ptrtoint(buffer, I64)


def describe(matrix: Tensor) -> tuple[Tensor, int, int]:
    """A matrix as three fields of a job: itself, the bytes between its rows and its dtype."""
    return matrix, matrix.stride(0) * matrix.itemsize, DTYPE_CODES[matrix.dtype]


def run_job(kernel: Any, tasks: int, elements: int, *fields: Tensor | float | None) -> None:
    """Runs a kernel on a *job*: a counter of the tasks taken, then `fields`, 8 bytes each.

    A tensor is its address, `None` is 0 and a float is a double.
    """

    def word(field: Tensor | float | None) -> int:
        if isinstance(field, Tensor):
            return field.data_ptr()
        if isinstance(field, float):
            return int(struct.unpack("q", struct.pack("d", field))[0])
        return field or 0

    job = (ctypes.c_int64 * (1 + len(fields)))(0, *map(word, fields))
    wanted = min(torch.get_num_threads(), tasks, elements // _ELEMENTS_PER_THREAD)
    threads.run(kernel, job, wanted)
