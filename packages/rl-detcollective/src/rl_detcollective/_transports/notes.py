"""The short note in which each rank tells the others what call it is making."""

import hashlib
from collections.abc import Mapping, Sequence

import torch

NOTE_BYTES = 96
_DIGEST_BYTES = 8
# The rest is a digest of the order in which the elements travel, or zeros for row-major order.
_CALL_BYTES = NOTE_BYTES - _DIGEST_BYTES


class CallMismatch(ValueError):
    """Every rank raises this at the same step, so the collective stays usable."""


class OrderMismatch(CallMismatch):
    """The ranks make the same call, but would send its elements in different orders."""


def describe(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def call_note(label: str, tensors: Sequence[tuple[torch.dtype, torch.Size]] = ()) -> bytes:
    """A digest of the whole call, then as much of its description as fits."""
    text = " ".join([label, *(describe(*tensor) for tensor in tensors)]).encode()
    note = _digest(text) + text
    note = note.ljust(_CALL_BYTES) if len(note) <= _CALL_BYTES else note[: _CALL_BYTES - 3] + b"..."
    return note + bytes(_DIGEST_BYTES)


def in_order(note: bytes, orders: Mapping[int, Sequence[int]]) -> bytes:
    """The note of a call in which the tensors at some places have their dimensions permuted."""
    return call_of(note) + _digest(repr(orders).encode()) if orders else note


def call_of(note: bytes) -> bytes:
    """The part of a note that decides the sizes of the call's messages."""
    return note[:_CALL_BYTES]


def _digest(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()


def require_agreement(notes: Sequence[bytes]) -> None:
    if notes.count(notes[0]) == len(notes):
        return
    calls = list(map(call_of, notes))
    if len(set(calls)) == 1:
        raise OrderMismatch
    kinds = [
        f"rank {calls.index(call)}: {call[_DIGEST_BYTES:].decode(errors='replace').strip()}"
        for call in dict.fromkeys(calls)
    ]
    raise CallMismatch(f"the ranks of the group made different calls; {'; '.join(kinds)}")
