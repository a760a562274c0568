"""Allocating large buffers."""

import contextlib
import ctypes
import math
import mmap
import sys
import weakref
from collections import deque

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_MADV_FREE = 8  # Pythons that were built on an old Linux lack the name.

_spare: deque[mmap.mmap] = deque(maxlen=1)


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
    if not _is_worth_mapping(size, device):
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(_map_pages(size), dtype=dtype).view(shape)


def recycled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, on the pages of the last such tensor that was freed if they are enough.

    Linux clears every fresh page, which takes longer than computing a gradient into it.
    """
    size = math.prod(shape) * dtype.itemsize
    if not _is_worth_mapping(size, device):
        return allocate(shape, dtype, device)
    try:
        pages = _spare.pop()
    except IndexError:
        pages = None
    if pages is None or len(pages) < size:
        pages = _map_pages(size)
    # The tensor's storage keeps this view alive, so its end means that no tensor uses the pages.
    view = memoryview(pages)[:size]
    weakref.finalize(view, _keep_as_spare, pages).atexit = False
    return torch.frombuffer(view, dtype=dtype).view(shape)


def _keep_as_spare(pages: mmap.mmap) -> None:
    # Kept only if Linux agrees to take the pages back whenever it is short of memory.
    with contextlib.suppress(OSError):
        pages.madvise(_MADV_FREE)
        _spare.append(pages)


def _is_worth_mapping(size: int, device: torch.device) -> bool:
    return sys.platform == "linux" and device.type == "cpu" and size >= 8 * _HUGE_PAGE


def _map_pages(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
