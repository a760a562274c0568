"""Choosing a transport, together with the other members of a group."""

import numbers
import os
import secrets
import struct
from datetime import timedelta

import torch
import torch.distributed as dist

from ._shared import share_memory
from ._transport import NOTE_BYTES, AllToAll, Alone, PointToPoint, Transport

SMALLEST_STAGING = 4096
_LARGEST_STAGING = 1 << 30
_PROTOCOL = 1
_SETTINGS = struct.Struct("<IqI?")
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
        capacity, limit = _capacity(max_size_bytes, ranks), _time_limit(timeout)
    except ValueError as error:
        if ranks == 1:
            raise
        # The others are told first, so that none is left waiting.
        capacity, limit, refusal = 0, None, error
    if group is None or ranks == 1:
        return Alone(capacity)

    backend = backend_of(group, device)
    if limit is None:
        options = getattr(backend, "options", None)
        limit = getattr(options, "_timeout", dist.constants.default_pg_timeout)
    on_gloo = device.type == "cpu" and backend.name() == "gloo"
    transport = (PointToPoint if on_gloo else AllToAll)(group, device, limit)

    shared_memory &= on_gloo and os.environ.get("RL_DETCOLLECTIVE_SHARED_MEMORY") != "0"
    tag = (1 << 30) + secrets.randbits(29)
    note = _SETTINGS.pack(_PROTOCOL, capacity, tag, shared_memory).ljust(NOTE_BYTES)
    try:
        notes = transport.swap_notes(note)
    except RuntimeError as error:
        raise dist.DistError(f"not every rank of the group joined: {error}") from error
    protocols, capacities, tags, willing = zip(*map(_SETTINGS.unpack_from, notes), strict=True)
    if len(set(protocols)) > 1:
        raise RuntimeError("the ranks run versions of rl-detcollective that cannot work together")
    if not (capacity := min(capacities)):
        raise refusal or ValueError(
            f"rank {capacities.index(0)} has a bad max_size_bytes or timeout"
        )
    if isinstance(transport, PointToPoint):
        transport.tag = tags[0]
    if all(willing) and (shared := share_memory(transport, capacity, limit.total_seconds())):
        return shared
    transport.reserve(capacity)
    return transport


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
