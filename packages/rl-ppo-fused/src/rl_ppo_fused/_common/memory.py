"""Allocating large buffers."""

import contextlib
import ctypes
import math
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, on huge pages where Linux gives them on request.

    Faulting in a fresh gradient 4 KiB at a time takes several times as long as computing it.
    """
    buffer = torch.empty(shape, dtype=dtype, device=device)
    if sys.platform == "linux" and device.type == "cpu" and buffer.nbytes >= 2 * _HUGE_PAGE:
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        # Only advice: where it is refused, the buffer works as it is.
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(buffer.data_ptr() + skipped),
            ctypes.c_size_t(buffer.nbytes - skipped),
            mmap.MADV_HUGEPAGE,
        )
    return buffer


def workspace(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`allocate` for a buffer that no caller sees. A large one stays out of the C heap.

    There it would leave a hole between the activations, which the next one just fails to fit.
    """
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or device.type != "cpu" or size < 8 * _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device=device)
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
