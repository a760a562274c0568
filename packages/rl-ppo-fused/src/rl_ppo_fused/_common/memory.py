"""Allocating large buffers."""

import ctypes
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
