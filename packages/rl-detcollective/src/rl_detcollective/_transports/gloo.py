"""Pieces over gloo's point-to-point messages, which go straight from tensor to tensor."""

import contextlib
import os
import sys
import zlib
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .base import LOOK_AHEAD, Pieces, Staging, Transport
from .notes import NOTE_BYTES, call_of, require_agreement

# Far from the small numbers that programs use, since the first notes travel on the user's group.
_NOTE_TAG = 0x7FFF_D37C
_CPU = torch.device("cpu")

_Works = list[tuple[int, dist.Work]]  # each with its peer


def own_connections(group: dist.ProcessGroup, name: str, timeout: timedelta) -> Any:
    """A second gloo backend among the members, whose traffic and failures are its own."""

    def create() -> Any:
        # gloo's socket thread spins on a lock that the sender holds. If waking lets it preempt the
        # sender, it wastes a whole time slice. It inherits this policy, under which it cannot.
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        store = dist.PrefixStore(f"rl-detcollective/{name}/", group.get_group_store())
        return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)

    # In a thread of its own, so that the caller's scheduling policy stays as it is.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(create).result()


class Gloo(Transport):
    name = "gloo"

    def __init__(self, group: Any, capacity: int, timeout: timedelta) -> None:
        self.rank, self.world_size = group.rank(), group.size()
        self.capacity = capacity
        # Two ranks send no more by swapping everything. That saves a step and doubles the adding.
        self.swap_bytes = 1 << 20 if self.world_size == 2 else 0
        self._group = group
        self._timeout = timeout
        self._inboxes = deque(Staging.allocate(capacity, _CPU) for _ in range(1 + LOOK_AHEAD))
        self._scatters: deque[tuple[list[Tensor], _Works]] = deque()  # begun, and not yet returned
        # Each rank starts with its next neighbour, so that they do not all send to rank 0 at once.
        self._peers = [(self.rank + step) % self.world_size for step in range(1, self.world_size)]
        self._notes = [bytearray(NOTE_BYTES) for _ in range(self.world_size)]
        self._note_tensors = [torch.frombuffer(note, dtype=torch.uint8) for note in self._notes]
        self._note_works: _Works = []
        self._works: _Works = []
        self._disagreements = 0
        self._tag = 0

    def swap_notes(self, note: bytes) -> list[bytes]:
        self.announce(note)
        return self._read_notes()

    def announce(self, note: bytes) -> None:
        self._notes[self.rank][:] = note
        own = [self._note_tensors[self.rank]] * self.world_size
        self._note_works = self._post(own, self._note_tensors, _NOTE_TAG)
        # The first piece leaves before the notes are in. Under this tag it can only meet a rank
        # that made the same call, which matters because gloo aborts on a message that is too long.
        self._tag = zlib.crc32(call_of(note), self._disagreements) >> 2

    def settle(self) -> None:
        works = self._works
        self._works = []
        if self._note_works:
            notes = self._read_notes()
            if len(set(notes)) > 1:
                # Messages between different calls are never received. The count changes later
                # tags, so that no later call picks them up.
                self._disagreements += 1
                calls = list(map(call_of, notes))
                self._wait([(r, work) for r, work in works if calls[r] == calls[self.rank]])
                require_agreement(notes)
        self._wait(works)

    def scatter(self, pieces: Pieces, upcoming: Sequence[Pieces] = ()) -> list[Tensor]:
        if not self._scatters:
            self._begin_scatter(pieces)
        received, works = self._scatters.popleft()
        if self._note_works:  # Nothing is sent ahead until the ranks are known to agree.
            self._works += works
            works = []
            self.settle()
        # The next pieces then travel while this one is added up.
        for later in upcoming[len(self._scatters) :]:
            self._inboxes.rotate()
            self._begin_scatter(later)
        self._wait(works)
        return received

    def _begin_scatter(self, pieces: Pieces) -> None:
        own = pieces[self.rank]
        size = own.numel()
        inbox = self._inboxes[0]
        received = [inbox.view(own.dtype, r * size, size) for r in range(self.world_size)]
        received[self.rank] = own
        self._scatters.append((received, self._post(pieces, received, self._tag)))

    def share(self, piece: Tensor) -> list[Tensor]:
        return self.scatter([piece] * self.world_size)

    def gather(self, pieces: Sequence[Tensor]) -> None:
        # Under a tag of their own, since a rank that sends ahead mixes them into its scatters.
        self._works += self._post([pieces[self.rank]] * self.world_size, pieces, self._tag ^ 1)

    def close(self) -> None:
        self._group = None
        self._works = []
        self._note_works = []
        self._scatters.clear()

    def _post(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], tag: int) -> _Works:
        works = []
        # Receives are posted first, so that a send finds its buffer ready.
        for begin, pieces in (self._group.recv, incoming), (self._group.send, outgoing):
            for peer in self._peers:
                try:
                    if pieces[peer].numel():
                        works.append((peer, begin([pieces[peer]], peer, tag)))
                except RuntimeError as error:
                    raise _missing(peer, error) from None
        return works

    def _read_notes(self) -> list[bytes]:
        works = self._note_works
        self._note_works = []
        self._wait(works)
        return [bytes(note) for note in self._notes]

    def _wait(self, works: _Works) -> None:
        for peer, work in works:
            try:
                work.wait(self._timeout)
            except RuntimeError as error:
                raise _missing(peer, error) from None


def _missing(peer: int, error: RuntimeError) -> ConnectionError:
    return ConnectionError(f"rank {peer} of the group is missing: {error}")
