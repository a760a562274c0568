"""A right operand that a CPU product has written as it goes, such as one that is held quantised."""

import ctypes
from typing import Any, NamedTuple

from torch import Tensor


class Deferred(NamedTuple):
    """Stands for `b` in `matmul` and `grouped_matmul`, on a CPU and without autograd.

    A product of a few rows has a few columns written at a time, always to the same place.
    They then never leave the cache, and only what they are made from is read from memory.

    Attributes:
        room: Has `b`'s shape and dtype, and its columns lie end to end. A larger product has them
            written here. Its contents mean nothing, before the product or after it.
        write: A native function of the address of four int64: that of `context`, that of a column
            in `room`, a count, and where that many columns from that one on are to be written.
        context: Any address in it must point into a tensor.
    """

    room: Tensor
    write: Any
    context: ctypes.Array[ctypes.c_int64]

    def words(self) -> tuple[int, int]:
        return ctypes.cast(self.write, ctypes.c_void_p).value or 0, ctypes.addressof(self.context)


def opened(b: Tensor | Deferred) -> tuple[Tensor, Deferred | None]:
    if not isinstance(b, Deferred):
        return b, None
    # Any other kernel would multiply by whatever the room holds.
    if not b.room.is_cpu:
        raise ValueError(f"only a CPU's product takes a deferred operand, not {b.room.device}'s")
    return b.room, b
