"""The short note in which each rank tells the others what call it is making."""

import functools
import hashlib
from collections.abc import Sequence

import torch

NOTE_BYTES = 96
_DIGEST_BYTES = 8


class CallMismatch(ValueError):
    """Every rank raises this at the same step, so the collective stays usable."""


def describe(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


@functools.lru_cache(maxsize=1024)
def call_note(label: str, tensors: tuple[tuple[torch.dtype, torch.Size], ...] = ()) -> bytes:
    """A digest of the whole call, then as much of its description as fits."""
    text = " ".join([label, *(describe(*tensor) for tensor in tensors)]).encode()
    note = hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest() + text
    return note.ljust(NOTE_BYTES) if len(note) <= NOTE_BYTES else note[: NOTE_BYTES - 3] + b"..."


def require_agreement(notes: Sequence[bytes]) -> None:
    if notes.count(notes[0]) != len(notes):
        calls = [
            f"rank {notes.index(note)}: {note[_DIGEST_BYTES:].decode(errors='replace').strip()}"
            for note in dict.fromkeys(notes)
        ]
        raise CallMismatch(f"the ranks of the group made different calls; {'; '.join(calls)}")
