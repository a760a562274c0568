"""Keeping large CPU reductions in the cache, and clear of page faults."""

import numpy as np
import torch
from torch import Tensor

_TILE = 2**17
_HUGE_BYTES = 2**22


def tiles(*rows: Tensor) -> list[tuple[Tensor, ...]]:
    """Equally long rows, cut alike into pieces whose temporaries fit the CPU's cache."""
    if rows[0].device.type != "cpu" or len(rows[0]) <= _TILE:
        return [rows]
    return list(zip(*(row.split(_TILE) for row in rows), strict=True))


def empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`like.new_empty(shape)`, through NumPy if it is large, since NumPy asks for huge pages."""
    size = torch.Size(shape).numel() * like.element_size()
    if like.device.type != "cpu" or size < _HUGE_BYTES:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(size, np.uint8)).view(like.dtype).view(shape)
