"""A CPU rank's memory: reusing that of activations, as torch's allocator does on a GPU.

A page that is new to the process costs a fault, and those took up to a third of an update.
"""

import contextlib
import ctypes
import itertools
import mmap
from collections.abc import Iterator, Sequence

import psutil
import torch
from torch import Tensor

# From glibc's malloc.h. Other C libraries lack these calls, and are left as they are.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX = 65536
_HUGE_PAGE = 2 << 20
_LINE = 64
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


def _applies() -> bool:
    return hasattr(_libc, "malloc_trim") and not torch.cuda.is_available()


def keep_freed_memory() -> None:
    """By default glibc returns the activations' memory to the kernel after each micro-batch."""
    if _applies():
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc accepts


@contextlib.contextmanager
def reserving(size: int) -> Iterator[None]:
    """Serves even the largest tensors from the heap, of which `size` bytes get huge pages.

    That room is only reserved: a page takes memory once it is written.
    """
    if not _applies():
        yield
        return
    # Linux would refuse to fork a process whose heap is larger than the machine's memory.
    size = min(size, psutil.virtual_memory().total // 4)
    _libc.mallopt(_M_MMAP_MAX, 0)
    try:
        # Both are only advice. Where one is refused, the heap works as it is.
        if size >= 4 * _HUGE_PAGE and (start := _libc.malloc(ctypes.c_size_t(size))):
            first_page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
            _libc.madvise(first_page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
            _libc.free(ctypes.c_void_p(start))
        yield
    finally:
        _libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)


def release() -> None:
    """Give the freed memory back to the kernel."""
    if _applies():
        _libc.malloc_trim(0)


def discard(storage: torch.UntypedStorage) -> None:
    """Give back the pages of a CPU buffer that is to be overwritten before it is read again."""
    skipped = -storage.data_ptr() % mmap.PAGESIZE  # its first and last pages may hold others' data
    size = (storage.nbytes() - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    if _applies() and size > 0:
        start = ctypes.c_void_p(storage.data_ptr() + skipped)
        _libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def temporary_like(x: Tensor) -> Tensor:
    """An empty tensor whose place, once it is freed, can take another of the same size.

    glibc needs some slack to align a tensor. Without it, every layer would leave a useless hole.
    """
    return x.new_empty(x.numel() + 2 * _LINE).resize_(x.shape)


def zeros_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For flat tensors. On a CPU they take no memory until they are written."""
    if not all(x.is_cpu for x in tensors):
        return [torch.zeros_like(x) for x in tensors]
    starts = [0, *itertools.accumulate(x.nbytes + -x.nbytes % _LINE for x in tensors)]
    try:
        pages = mmap.mmap(-1, starts[-1] + 1, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {starts[-1]:,} bytes") from error
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return [
        torch.frombuffer(pages, dtype=x.dtype, count=len(x), offset=start) if len(x) else x.clone()
        for x, start in zip(tensors, starts, strict=False)
    ]
