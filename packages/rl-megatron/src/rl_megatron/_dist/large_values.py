"""Sending values that hold large arrays. The arrays arrive as views of what was received.

torch's `all_gather_object` would copy each array into a pickle, and pad all to the largest rank's.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rl_megatron._dist.agree import from_all

_WORD = 8  # bytes of a size; every part starts at a multiple of it


def from_all_large(value: Any) -> list[Any]:
    """Every rank's value, in rank order. This rank's is the object itself."""
    own = dist.get_rank()
    values = []
    if dist.get_world_size() == 1:
        return [value]
    block = _pack(value)
    # One rank at a time, so that nothing is padded and a GPU holds only one rank's bytes.
    for rank, size in enumerate(from_all(len(block))):
        data = torch.from_numpy(block).to(_device()) if rank == own else _empty_bytes(size)
        dist.broadcast(data, rank)
        values.append(value if rank == own else _unpack(data.cpu().numpy()))
    return values


def to_each(values: Sequence[Any], group: dist.ProcessGroup | None = None) -> list[Any]:
    """Send `values[r]` to rank `r`. Returns what each rank sent to this one."""
    own = dist.get_rank(group)
    device = _device(group)
    if len(values) == 1:
        return list(values)
    blocks = [_pack(None if rank == own else value) for rank, value in enumerate(values)]
    sent_sizes = list(map(len, blocks))
    sizes = torch.tensor(sent_sizes, device=device)
    # A rank must know what it will receive before it can make room for it.
    dist.all_to_all_single(received_sizes := torch.empty_like(sizes), sizes, group=group)
    data = torch.from_numpy(np.concatenate(blocks)).to(device)
    blocks.clear()  # or the data would be held three times over
    dist.all_to_all_single(
        received := _empty_bytes(int(received_sizes.sum()), group),
        data,
        received_sizes.tolist(),
        sent_sizes,
        group,
    )
    found = [_unpack(block.numpy()) for block in received.cpu().split(received_sizes.tolist())]
    found[own] = values[own]
    return found


def _pack(value: Any) -> np.ndarray:
    """The number of parts, their sizes, a pickle, and then the memory of each array in it."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, 5, buffer_callback=buffers.append)
    parts = [memoryview(head), *(buffer.raw() for buffer in buffers)]
    sizes = list(map(len, parts))
    starts = _starts(sizes)
    block = np.zeros(starts[-1], np.uint8)
    block[: starts[0]].view(np.int64)[:] = [len(sizes), *sizes]
    for start, part in zip(starts, parts, strict=False):
        block.data[start : start + len(part)] = part
    return block


def _unpack(block: np.ndarray) -> Any:
    table = block.view(np.int64)
    sizes = table[1 : 1 + table[0]].tolist()
    spans = zip(_starts(sizes), sizes, strict=False)
    head, *buffers = (block.data[start : start + size] for start, size in spans)
    return pickle.loads(head, buffers=buffers)


def _starts(sizes: Sequence[int]) -> list[int]:
    return np.cumsum([_WORD * (1 + len(sizes)), *(size + -size % _WORD for size in sizes)]).tolist()


def _empty_bytes(size: int, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=_device(group))


def _device(group: dist.ProcessGroup | None = None) -> str:
    # Not by the backend's name: a caller's own job may have "cuda:nccl", or have named none.
    return "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
