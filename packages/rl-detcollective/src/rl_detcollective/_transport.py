"""Ways to move pieces between ranks through a process group. None of them adds anything."""

import abc
import weakref
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

NOTE_BYTES = 96


class Staging:
    """A fixed buffer that hands out typed views of itself."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._views: dict[tuple[torch.dtype, int, int], Tensor] = {}

    @classmethod
    def allocate(cls, size: int, device: torch.device) -> "Staging":
        with torch.inference_mode(False):
            return cls(torch.empty(size, dtype=torch.uint8, device=device))

    def view(self, dtype: torch.dtype, start: int, size: int) -> Tensor:
        # Making a view costs as much as adding a small message, and training repeats its sizes.
        view = self._views.get((dtype, start, size))
        if view is None:
            if len(self._views) >= 1024:
                self._views.clear()
            with torch.inference_mode(False):
                view = self._memory.view(dtype)[start : start + size]
            self._views[dtype, start, size] = view
        return view


class Transport(abc.ABC):
    """Every rank makes the same calls. What a call returns is valid until the next one."""

    name: str
    rank: int
    world_size: int
    # What one call may receive from all ranks together.
    capacity: int

    @abc.abstractmethod
    def swap_notes(self, note: bytes) -> list[bytes]:
        """Every rank's note of `NOTE_BYTES`."""

    @abc.abstractmethod
    def scatter(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        """Send `pieces[r]` to rank r, and return what each rank sent here.

        Sizes may differ by destination, but not by sender.
        """

    @abc.abstractmethod
    def share(self, piece: Tensor) -> list[Tensor]:
        """Every rank's `piece`, all of one size."""

    @abc.abstractmethod
    def gather(self, pieces: Sequence[Tensor]) -> None:
        """Fill in `pieces[r]` from rank r, which has filled in its own."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release everything, without waiting for another rank."""


class _OverGroup(Transport):
    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        # A collective that is cached for a group must not keep that group alive.
        self._group_ref = weakref.ref(group)
        self._device = device
        self._timeout = timeout
        self.rank, self.world_size = group.rank(), group.size()
        self.reserve(0)

    @property
    def _group(self) -> dist.ProcessGroup:
        group = self._group_ref()
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    def reserve(self, capacity: int) -> None:
        self.capacity = capacity
        self._inbox = Staging.allocate(capacity, self._device)

    def close(self) -> None:
        self.reserve(0)


class PointToPoint(_OverGroup):
    """gloo's tagged sends, which copy nothing and cannot cross the group's other traffic."""

    name = "gloo"
    # Whoever goes on to use this transport first agrees on a tag of its own.
    tag = 0x7FFF_D37C

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        super().__init__(group, device, timeout)
        self._peers = [(self.rank + step) % self.world_size for step in range(1, self.world_size)]
        self._notes = [bytearray(NOTE_BYTES) for _ in range(self.world_size)]
        self._note_tensors = [torch.frombuffer(note, dtype=torch.uint8) for note in self._notes]

    def swap_notes(self, note: bytes) -> list[bytes]:
        self._notes[self.rank][:] = note
        self.gather(self._note_tensors)
        return [bytes(note) for note in self._notes]

    def scatter(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        own = pieces[self.rank]
        size = own.numel()
        received = [self._inbox.view(own.dtype, r * size, size) for r in range(self.world_size)]
        received[self.rank] = own
        self._exchange(pieces, received)
        return received

    def share(self, piece: Tensor) -> list[Tensor]:
        return self.scatter([piece] * self.world_size)

    def gather(self, pieces: Sequence[Tensor]) -> None:
        self._exchange([pieces[self.rank]] * self.world_size, pieces)

    def _exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        group, tag = self._group, self.tag
        works = [group.recv([incoming[r]], r, tag) for r in self._peers if incoming[r].numel()]
        works += [group.send([outgoing[r]], r, tag) for r in self._peers if outgoing[r].numel()]
        for work in works:
            work.wait(self._timeout)


class AllToAll(_OverGroup):
    """The two collectives that NCCL and every other backend have, on raw bytes."""

    name = "all-to-all"

    def reserve(self, capacity: int) -> None:
        super().reserve(capacity)
        self._outbox = Staging.allocate(capacity, self._device)

    def swap_notes(self, note: bytes) -> list[bytes]:
        own = torch.frombuffer(bytearray(note), dtype=torch.uint8).to(self._device)
        notes = own.new_empty(self.world_size * NOTE_BYTES)
        # The host has to read the notes, so this is where it can notice a rank that is missing.
        self._all_gather(notes, own).wait(self._timeout)
        return [row.tobytes() for row in notes.view(-1, NOTE_BYTES).cpu().numpy()]

    def scatter(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        own = pieces[self.rank]
        packed = self._outbox.view(own.dtype, 0, sum(piece.numel() for piece in pieces))
        torch.cat(list(pieces), out=packed)
        received = self._inbox.view(own.dtype, 0, own.numel() * self.world_size)
        options = dist.AllToAllOptions()
        options.timeout = self._timeout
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
        self._all_gather(received.view(torch.uint8), piece.view(torch.uint8)).wait()
        return list(received.view(self.world_size, piece.numel()))

    def gather(self, pieces: Sequence[Tensor]) -> None:
        own = pieces[self.rank]
        padded = self._outbox.view(own.dtype, 0, max(piece.numel() for piece in pieces))
        padded[: own.numel()] = own
        for piece, received in zip(pieces, self.share(padded), strict=True):
            piece.copy_(received[: piece.numel()])

    def _all_gather(self, whole: Tensor, part: Tensor) -> dist.Work:
        options = dist.distributed_c10d.AllgatherOptions()
        options.timeout = self._timeout
        return self._group._allgather_base(whole, part, options)


class Alone(Transport):
    """A group of one, which needs no process group."""

    name = "local"
    rank = 0
    world_size = 1

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def swap_notes(self, note: bytes) -> list[bytes]:
        return [note]

    def scatter(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        return list(pieces)

    def share(self, piece: Tensor) -> list[Tensor]:
        return [piece]

    def gather(self, pieces: Sequence[Tensor]) -> None:
        pass

    def close(self) -> None:
        pass
