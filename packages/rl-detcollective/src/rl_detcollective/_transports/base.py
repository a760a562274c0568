"""What a transport does: it moves pieces between ranks, and never adds anything."""

import os
import sys
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .notes import NOTE_BYTES, require_agreement

# After this long, a millisecond's delay is no longer worth a busy core.
_POLL_SECONDS = 0.1
LOOK_AHEAD = 2

Pieces = Sequence[Tensor]  # one for each rank


class Staging:
    """A fixed buffer that hands out typed views of itself."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._views: dict[tuple[torch.dtype, int, int], Tensor] = {}

    @classmethod
    def allocate(cls, size: int, device: torch.device) -> "Staging":
        return cls(torch.empty(size, dtype=torch.uint8, device=device))

    def view(self, dtype: torch.dtype, start: int, size: int) -> Tensor:
        # Making a view costs as much as adding a small message, and training repeats its sizes.
        view = self._views.get((dtype, start, size))
        if view is None:
            if len(self._views) >= 1024:
                self._views.clear()
            view = self._memory.view(dtype)[start : start + size]
            self._views[dtype, start, size] = view
        return view


class Transport(Protocol):
    """Every rank makes the same calls. What a call returns is valid until the next one."""

    name: str
    rank: int
    world_size: int
    # What one call may receive from all ranks together.
    capacity: int
    # Up to this size it is best for every rank to add up the whole message.
    swap_bytes: int

    def announce(self, note: bytes) -> None:
        """Begin a call. If the ranks' notes differ, this or the next step raises CallMismatch."""
        require_agreement(self.swap_notes(note))

    def settle(self) -> None:
        """Finish what `announce` and `gather` began."""
        return

    def close(self) -> None:
        """Hang up, without waiting for another rank."""
        return

    def swap_notes(self, note: bytes) -> list[bytes]:
        """Every rank's note of `NOTE_BYTES`."""

    def scatter(self, pieces: Pieces, upcoming: Sequence[Pieces] = ()) -> list[Tensor]:
        """Send `pieces[r]` to rank r, and return what each rank sent here.

        Sizes may differ by destination, but not by sender. `upcoming` has the pieces of up to
        `LOOK_AHEAD` next calls, which a transport may send already. Ranks need not agree on it.
        """

    def share(self, piece: Tensor) -> list[Tensor]:
        """Every rank's `piece`, all of one size."""

    def gather(self, pieces: Sequence[Tensor]) -> None:
        """Fill in `pieces[r]` from rank r, by the end of the next `settle`."""


class AllToAll(Transport):
    """The two collectives that NCCL and every other backend have, on raw bytes."""

    name = "all-to-all"

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, capacity: int, timeout: timedelta
    ) -> None:
        self.rank, self.world_size = group.rank(), group.size()
        self.capacity = capacity
        self.swap_bytes = sys.maxsize if self.world_size == 2 else 0
        # A collective that is cached for a group must not keep that group alive.
        self._group_ref = weakref.ref(group)
        self._device = device
        self._timeout = timeout
        self._inbox = Staging.allocate(capacity, device)
        self._outbox = Staging.allocate(capacity, device)

    @property
    def _group(self) -> dist.ProcessGroup:
        group = self._group_ref()
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    def swap_notes(self, note: bytes) -> list[bytes]:
        own = torch.frombuffer(bytearray(note), dtype=torch.uint8).to(self._device)
        notes = own.new_empty(self.world_size * NOTE_BYTES)
        # The host has to read the notes, so this is where it can notice a rank that is missing.
        work = self._all_gather(notes, own)
        if notes.is_cuda:
            poll(work, min(_POLL_SECONDS, self._timeout.total_seconds()))
        work.wait(self._timeout)
        return [row.tobytes() for row in notes.view(-1, NOTE_BYTES).cpu().numpy()]

    def scatter(self, pieces: Pieces, upcoming: Sequence[Pieces] = ()) -> list[Tensor]:
        own = pieces[self.rank]
        packed = self._outbox.view(own.dtype, 0, sum(piece.numel() for piece in pieces))
        torch.cat(list(pieces), out=packed)
        received = self._inbox.view(own.dtype, 0, own.numel() * self.world_size)
        options = dist.AllToAllOptions()
        options.timeout = self._timeout
        # As bytes, because a backend may lack some dtypes, and here it only has to copy.
        self._group.alltoall_base(
            received.view(torch.uint8),
            packed.view(torch.uint8),
            [own.nbytes] * self.world_size,
            [piece.nbytes for piece in pieces],
            options,
        ).wait()
        return list(received.view(self.world_size, own.numel()))

    def share(self, piece: Tensor) -> list[Tensor]:
        received = self._inbox.view(piece.dtype, 0, piece.numel() * self.world_size)
        piece = piece.as_strided(piece.shape, (1,))  # a single element may come with any stride
        self._all_gather(received.view(torch.uint8), piece.view(torch.uint8)).wait()
        return list(received.view(self.world_size, piece.numel()))

    def gather(self, pieces: Sequence[Tensor]) -> None:
        own = pieces[self.rank]
        # An all-gather needs equal sizes, and the ranks' shares may differ.
        padded = self._outbox.view(own.dtype, 0, max(piece.numel() for piece in pieces))
        padded[: own.numel()] = own
        for piece, received in zip(pieces, self.share(padded), strict=True):
            piece.copy_(received[: piece.numel()])

    def _all_gather(self, whole: Tensor, part: Tensor) -> dist.Work:
        options = dist.distributed_c10d.AllgatherOptions()
        options.timeout = self._timeout
        return self._group._allgather_base(whole, part, options)


def poll(work: dist.Work, seconds: float) -> None:
    """Return as soon as `work` is done, or after `seconds`.

    NCCL's own timed wait sleeps a millisecond or more at a time, far longer than a note travels.
    """
    deadline = time.monotonic() + seconds
    while not work.is_completed() and time.monotonic() < deadline:
        os.sched_yield()


class SingleRank(Transport):
    """A group of one, which needs no process group."""

    name = "local"
    rank = 0
    world_size = 1
    swap_bytes = sys.maxsize

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def swap_notes(self, note: bytes) -> list[bytes]:
        return [note]

    def scatter(self, pieces: Pieces, upcoming: Sequence[Pieces] = ()) -> list[Tensor]:
        return list(pieces)

    def share(self, piece: Tensor) -> list[Tensor]:
        return [piece]

    def gather(self, pieces: Sequence[Tensor]) -> None:
        pass
