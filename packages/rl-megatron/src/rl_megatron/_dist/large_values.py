"""Sending values that hold large arrays. The arrays arrive as views of what was received."""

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
    own, values = dist.get_rank(), []
    if dist.get_world_size() == 1:
        return [value]
    block = _block(value)
    # One rank at a time, so that nothing is padded and a GPU holds only one rank's bytes.
    for rank, size in enumerate(from_all(len(block))):
        data = torch.from_numpy(block).to(_device()) if rank == own else _room(size)
        dist.broadcast(data, rank)
        values.append(value if rank == own else _value(data.cpu().numpy()))
    return values


def to_each(values: Sequence[Any]) -> list[Any]:
    """Send `values[r]` to rank `r`. Returns what each rank sent to this one."""
    own = dist.get_rank()
    if len(values) == 1:
        return list(values)
    blocks = [_block(None if rank == own else value) for rank, value in enumerate(values)]
    going = list(map(len, blocks))
    sizes = torch.tensor(going, device=_device())
    dist.all_to_all_single(coming := torch.empty_like(sizes), sizes)
    data = torch.from_numpy(np.concatenate(blocks)).to(_device())
    blocks.clear()
    dist.all_to_all_single(received := _room(int(coming.sum())), data, coming.tolist(), going)
    found = [_value(block.numpy()) for block in received.cpu().split(coming.tolist())]
    found[own] = values[own]
    return found


def _block(value: Any) -> np.ndarray:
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


def _value(block: np.ndarray) -> Any:
    table = block.view(np.int64)
    sizes = table[1 : 1 + table[0]].tolist()
    spans = zip(_starts(sizes), sizes, strict=False)
    head, *buffers = (block.data[start : start + size] for start, size in spans)
    return pickle.loads(head, buffers=buffers)


def _starts(sizes: Sequence[int]) -> list[int]:
    return np.cumsum([_WORD * (1 + len(sizes)), *(size + -size % _WORD for size in sizes)]).tolist()


def _room(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=_device())


def _device() -> str:
    return "cuda" if dist.get_backend() == "nccl" else "cpu"
