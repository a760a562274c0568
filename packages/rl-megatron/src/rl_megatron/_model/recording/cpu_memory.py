"""The buffers that recordings on a CPU work in."""

import collections
import ctypes
from typing import Any

import torch
from torch import Tensor


class BufferPool:
    """Buffers that are handed out again once no tensor uses them, as in a CUDA graph's pool.

    A replay reads and writes them in the same order, so the reuse is right there too. It keeps a
    step's activations in the processor's cache, and their size independent of the model's depth.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, list[torch.UntypedStorage]] = collections.defaultdict(list)
        self._addresses: set[int] = set()

    def like(self, x: Tensor) -> Tensor:
        """An uninitialised tensor with the shape and strides of `x`."""
        if not (needed := x.untyped_storage().nbytes()):
            return x
        size = 1 << (needed - 1).bit_length()  # so that steps of other sizes can use it too
        for storage in self._by_size[size]:
            if torch._C._storage_Use_Count(storage._cdata) == 1:  # noqa: SLF001 (only this list's)
                break
        else:
            self._by_size[size].append(storage := torch.UntypedStorage(size))
            self._addresses.add(storage.data_ptr())
        return _on_storage(x, storage)

    def holds(self, storage: torch.UntypedStorage) -> bool:
        return storage.data_ptr() in self._addresses

    def alias(self, x: Any) -> Any:
        """An argument for a replay, which does not count as a use of its buffer."""
        if isinstance(x, list | tuple):
            return [self.alias(item) for item in x]
        if not isinstance(x, Tensor):
            return x
        if not self.holds(storage := x.untyped_storage()):
            return x.detach()
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        return _on_storage(x, torch.frombuffer(memory, dtype=torch.uint8).untyped_storage())

    def buffers(self) -> list[torch.UntypedStorage]:
        return [storage for storages in self._by_size.values() for storage in storages]


def _on_storage(x: Tensor, storage: torch.UntypedStorage) -> Tensor:
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
