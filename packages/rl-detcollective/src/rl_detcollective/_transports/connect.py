"""Choosing a transport, together with the other members of a group."""

import numbers
import os
import secrets
import struct
from datetime import timedelta

import torch
import torch.distributed as dist

from .base import AllToAll, SingleRank, Transport
from .gloo import Gloo, own_connections
from .notes import NOTE_BYTES
from .shared_memory import share_memory

SMALLEST_STAGING = 4096
_LARGEST_STAGING = 1 << 30
_PROTOCOL = 2
_SETTINGS = struct.Struct("<Iq?16s")
_SWITCH = "RL_DETCOLLECTIVE_SHARED_MEMORY"
# Room for one element of the widest type from each rank.
_WIDEST = 16


def backend_of(
    group: dist.ProcessGroup, device: torch.device
) -> "torch._C._distributed_c10d.Backend":
    if device.type not in (served.type for served in group._device_types):
        raise ValueError(f"the process group has no backend for {device.type} tensors")
    return group._get_backend(device)


def default_device(group: dist.ProcessGroup | None) -> torch.device:
    cuda = torch.device("cuda")
    on_nccl = (
        group is not None
        and cuda in group._device_types
        and backend_of(group, cuda).name() == "nccl"
    )
    return cuda if on_nccl else torch.device("cpu")


def connect(
    group: dist.ProcessGroup | None,
    device: torch.device,
    max_size_bytes: int,
    timeout: float | timedelta | None,
    shared_memory: bool,
) -> Transport:
    ranks = 1 if group is None else group.size()
    refusal = None
    try:
        capacity = _capacity(max_size_bytes, ranks)
        limit = _time_limit(timeout)
    except ValueError as error:
        if ranks == 1:
            raise
        # The others are told first, so that none is left waiting.
        capacity = 0
        limit = None
        refusal = error
    if group is None or ranks == 1:
        return SingleRank(capacity)

    backend = backend_of(group, device)
    if limit is None:
        options = getattr(backend, "options", None)
        limit = getattr(options, "_timeout", dist.constants.default_pg_timeout)
    on_gloo = device.type == "cpu" and backend.name() == "gloo"
    # Only a wish: it is used if every rank has it, and all turn out to be on one host.
    shared_memory = bool(shared_memory) and on_gloo and os.environ.get(_SWITCH) != "0"
    # The ranks agree on the settings over the user's group, with a transport that has no buffers.
    first = Gloo(group, 0, limit) if on_gloo else AllToAll(group, device, 0, limit)
    note = _SETTINGS.pack(_PROTOCOL, capacity, shared_memory, secrets.token_bytes(16))
    try:
        notes = first.swap_notes(note.ljust(NOTE_BYTES))
        protocols, capacities, willing, names = zip(*map(_SETTINGS.unpack_from, notes), strict=True)
        if len(set(protocols)) > 1:
            raise ValueError("the ranks run versions of rl-detcollective that cannot work together")
        # All must cut a message alike, so the smallest buffer counts. A rank with bad settings sent
        # 0.
        if not (capacity := min(capacities)):
            rank = capacities.index(0)
            raise refusal or ValueError(f"rank {rank} has a bad max_size_bytes or timeout")
        if not on_gloo:
            return AllToAll(group, device, capacity, limit)
        if all(willing) and (shared := share_memory(first, capacity, limit.total_seconds())):
            return shared
        # Rank 0's random name keeps these connections apart from other collectives' in the store.
        return Gloo(own_connections(group, names[0].hex(), limit), capacity, limit)
    except (OSError, RuntimeError) as error:
        raise dist.DistError(f"the ranks of the group could not connect: {error}") from error


def _capacity(max_size_bytes: int, ranks: int) -> int:
    least = max(SMALLEST_STAGING, _WIDEST * ranks)
    if not isinstance(max_size_bytes, numbers.Integral) or max_size_bytes < least:
        raise ValueError(
            f"max_size_bytes must be an integer from {least} up, not {max_size_bytes!r}"
        )
    return min(int(max_size_bytes), _LARGEST_STAGING) // _WIDEST * _WIDEST


def _time_limit(timeout: float | timedelta | None) -> timedelta | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 1e-3 <= seconds <= 1e9:
        raise ValueError(f"timeout must be from 0.001 to 1e9 seconds, not {timeout!r}")
    return timedelta(seconds=seconds)
