"""Choosing a transport, together with the other members of a group."""

import os
import secrets
import struct
from datetime import timedelta

import torch
import torch.distributed as dist

from ._shared import share_memory
from ._transport import NOTE_BYTES, AllToAll, Alone, PointToPoint, Transport

SMALLEST_STAGING = 4096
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
    # A bad size is sent like a good one, so that every rank refuses it and none is left waiting.
    size = min(max(max_size_bytes, 0), 1 << 62) if isinstance(max_size_bytes, int) else 0
    if timeout is not None:
        timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if timeout < timedelta(milliseconds=1):
            raise ValueError(f"timeout must be at least 1 ms, not {timeout.total_seconds()} s")
    if group is None or group.size() == 1:
        return Alone(_capacity([size]))

    backend = backend_of(group, device)
    if timeout is None:
        options = getattr(backend, "options", None)
        timeout = getattr(options, "_timeout", dist.constants.default_pg_timeout)
    on_gloo = device.type == "cpu" and backend.name() == "gloo"
    transport = (PointToPoint if on_gloo else AllToAll)(group, device, timeout)

    shared_memory &= on_gloo and os.environ.get("RL_DETCOLLECTIVE_SHARED_MEMORY") != "0"
    tag = (1 << 30) + secrets.randbits(29)
    note = _SETTINGS.pack(_PROTOCOL, size, tag, shared_memory).ljust(NOTE_BYTES)
    protocols, sizes, tags, willing = zip(
        *map(_SETTINGS.unpack_from, transport.swap_notes(note)), strict=True
    )
    if len(set(protocols)) > 1:
        raise RuntimeError("the ranks run versions of rl-detcollective that cannot work together")
    capacity = _capacity(list(sizes))
    if isinstance(transport, PointToPoint):
        transport.tag = tags[0]
    if all(willing) and (shared := share_memory(transport, capacity, timeout.total_seconds())):
        return shared
    transport.reserve(capacity)
    return transport


def _capacity(sizes: list[int]) -> int:
    size, least = min(sizes), max(SMALLEST_STAGING, _WIDEST * len(sizes))
    if size < least:
        raise ValueError(
            f"max_size_bytes must be an integer of at least {least}, "
            f"which it is not on rank {sizes.index(size)}"
        )
    return size - size % _WIDEST
