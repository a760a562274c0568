"""Shared memory between the CPU ranks of one Linux host.

The memory is an anonymous file, handed over Unix sockets that have no path, so there is nothing for
another user to open or for a killed job to leave behind. The sockets then carry the barriers: the
kernel orders the memory accesses around them, lets a waiting rank sleep, and reports a dead one.
"""

import contextlib
import mmap
import os
import secrets
import select
import socket
import struct
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .base import Pieces, Staging, Transport
from .notes import NOTE_BYTES, require_agreement

_CACHE_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")
# Smaller pieces spend their time in barriers, and larger ones gain nothing.
_SMALLEST_PIECE, _LARGEST_PIECE = 1 << 20, 4 << 20
# Waking from sleep costs more than a short wait, during which other ranks still get the core.
_YIELD_SECONDS = 200e-6
_TOKEN_BYTES = 16
_HELLO = struct.Struct(f"{_TOKEN_BYTES}sI")
_CREDENTIALS = struct.Struct("iII")


class SharedMemory(Transport):
    """Pieces through shared memory. A rank has two slots in turn, so a step needs one barrier."""

    name = "shared memory"

    def __init__(
        self, rank: int, links: dict[int, socket.socket], memory: mmap.mmap, timeout: float
    ) -> None:
        self.rank, self.world_size = rank, len(links) + 1
        self._links = links
        self._owner = os.getpid()
        self._timeout = timeout
        self._polls = {peer: select.poll() for peer in links}
        for peer, link in links.items():
            link.setblocking(True)
            self._polls[peer].register(link, select.POLLIN)
        slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, self.world_size, -1)
        self._slots = [[Staging(slot) for slot in turn] for turn in slots]
        self.capacity = slots.shape[2]
        self.swap_bytes = 1 << 20 if self.world_size == 2 else 32 << 10
        self._note = b""

    def announce(self, note: bytes) -> None:
        self._note = note  # it rides on the first barrier

    def settle(self) -> None:
        if self._note:
            self._barrier()

    def _barrier(self) -> None:
        note = self._note or b"."
        self._note = b""
        notes = self.swap_notes(note)
        # A slower rank may still be reading the slot just written, so the next step takes the
        # other.
        self._slots.reverse()
        require_agreement(notes)

    def swap_notes(self, note: bytes) -> list[bytes]:
        notes = [note] * self.world_size
        peer = self.rank
        try:
            for peer in self._links:
                # Without the flag, a dead peer would send this process SIGPIPE.
                self._links[peer].send(note, socket.MSG_NOSIGNAL)
            started = time.monotonic()
            for peer in self._links:
                notes[peer] = self._receive(peer, started)
        except ConnectionError:
            raise ConnectionError(f"rank {peer} of the group died, failed or closed") from None
        return notes

    def _receive(self, peer: int, started: float) -> bytes:
        poll = self._polls[peer].poll
        while not poll(0):
            waited = time.monotonic() - started
            if waited < _YIELD_SECONDS:
                os.sched_yield()
            elif waited < self._timeout:
                # In bounded waits, as `poll` takes a C int of milliseconds.
                poll(min(self._timeout - waited, 3600) * 1000)
            else:
                raise TimeoutError(f"rank {peer} of the group did not arrive in {self._timeout} s")
        note = self._links[peer].recv(NOTE_BYTES)
        # An empty message means that the other end has closed.
        if not note:
            raise ConnectionError
        return note

    def scatter(self, pieces: Pieces, upcoming: Sequence[Pieces] = ()) -> list[Tensor]:
        slots = self._slots[0]
        own = pieces[self.rank]
        start = own_start = 0
        for rank, piece in enumerate(pieces):
            if rank == self.rank:
                own_start = start
            else:
                slots[self.rank].view(piece.dtype, start, piece.numel()).copy_(piece)
            start += piece.numel()
        self._barrier()
        received = [slot.view(own.dtype, own_start, own.numel()) for slot in slots]
        received[self.rank] = own
        return received

    def share(self, piece: Tensor) -> list[Tensor]:
        received = [slot.view(piece.dtype, 0, piece.numel()) for slot in self._slots[0]]
        received[self.rank].copy_(piece)
        self._barrier()
        received[self.rank] = piece
        return received

    def gather(self, pieces: Sequence[Tensor]) -> None:
        slots = self._slots[0]
        own = pieces[self.rank]
        slots[self.rank].view(own.dtype, 0, own.numel()).copy_(own)
        self._barrier()
        for peer in self._links:
            pieces[peer].copy_(slots[peer].view(own.dtype, 0, pieces[peer].numel()))

    def close(self) -> None:
        for link in self._links.values():
            # A forked child shares the socket: it must neither hang up nor keep the line open.
            if os.getpid() == self._owner:
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)
            link.close()
        self._slots = []  # the last view unmaps the memory


def share_memory(over: Transport, capacity: int, timeout: float) -> SharedMemory | None:
    """Connect the ranks of `over`. If any of them cannot join, all get None."""
    rank, world_size = over.rank, over.world_size
    # The first half names this rank's socket. Others can list that, so the second is a password.
    token = secrets.token_bytes(2 * _TOKEN_BYTES)
    tokens: list[bytes] = []
    links: dict[int, socket.socket] = {}
    memory: list[mmap.mmap] = []

    # The ranks vote after each step, so that all fall back together and none waits for a socket.
    def everyone(step: Callable[[], None]) -> bool:
        try:
            step()
            note = b"+" + token
        except OSError:
            note = b"-"
        notes = over.swap_notes(note.ljust(NOTE_BYTES))
        tokens[:] = [note[1 : 1 + len(token)] for note in notes]
        return all(note.startswith(b"+") for note in notes)

    def new_socket() -> socket.socket:
        link = sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        link.settimeout(timeout)
        return link

    def listen() -> None:
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            raise OSError("anonymous files and sockets need Linux")
        links[rank] = new_socket()
        links[rank].bind(_address(token))
        links[rank].listen(world_size)

    def connect() -> None:
        for peer in range(rank):
            links[peer] = new_socket()
            links[peer].connect(_address(tokens[peer]))
            _require_same_user(links[peer])
            links[peer].send(_HELLO.pack(tokens[peer][_TOKEN_BYTES:], rank))

    def accept() -> None:
        with links.pop(rank) as listener:
            for _ in range(rank + 1, world_size):
                link = sockets.enter_context(listener.accept()[0])
                link.settimeout(timeout)
                _require_same_user(link)
                password, peer = _HELLO.unpack(link.recv(_HELLO.size).ljust(_HELLO.size))
                if not secrets.compare_digest(password, token[_TOKEN_BYTES:]):
                    raise PermissionError("the process that connected is not of this group")
                links[peer] = link
        if rank == 0:
            size = 2 * world_size * min(capacity, _piece_bytes())
            memory.append(_create_memory(size, list(links.values())))

    def receive() -> None:
        if rank != 0:
            memory.append(_receive_memory(links[0]))

    with contextlib.ExitStack() as sockets:
        if not all(everyone(step) for step in (listen, connect, accept, receive)):
            return None
        # From here on the transport owns the sockets.
        sockets.pop_all()
    return SharedMemory(rank, links, memory[0], timeout)


def _piece_bytes() -> int:
    """An eighth of the L3 cache, so that a piece is still there when the other ranks read it."""
    try:
        cache_mib = int(_CACHE_SIZE.read_text().strip().removesuffix("K")) >> 10
    except (OSError, ValueError):
        return _LARGEST_PIECE
    return min(max(cache_mib // 8 << 20, _SMALLEST_PIECE), _LARGEST_PIECE)


def _address(token: bytes) -> str:
    return f"\0rl-detcollective-{token[:_TOKEN_BYTES].hex()}"


def _require_same_user(link: socket.socket) -> None:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
        raise PermissionError("the other end belongs to another user")


def _create_memory(size: int, links: Sequence[socket.socket]) -> mmap.mmap:
    descriptor = os.memfd_create("rl-detcollective")
    try:
        os.fchmod(descriptor, 0o600)
        # Claiming the pages now turns a shortage into an error here, and not a SIGBUS later.
        os.posix_fallocate(descriptor, 0, size)
        for link in links:
            socket.send_fds(link, [b"m"], [descriptor])
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)


def _receive_memory(link: socket.socket) -> mmap.mmap:
    descriptors = socket.recv_fds(link, 1, 1)[1]
    if not descriptors:
        raise OSError("the shared memory did not arrive")
    try:
        return mmap.mmap(descriptors[0], 0)  # all of it, as rank 0 chose the size
    finally:
        os.close(descriptors[0])
