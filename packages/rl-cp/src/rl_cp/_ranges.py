"""Index arithmetic on ragged runs, without a loop over them.

Whatever has an entry per token is made by NumPy, on the CPU. Page faults are most of its cost, and
NumPy asks for huge pages.
"""

import numpy as np
import torch
from torch import Tensor

_TILE = 2**15


def boundaries(lengths: Tensor) -> Tensor:
    """`[2, 3]` gives `[0, 2, 5]`."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def repeated(values: Tensor, counts: Tensor) -> Tensor:
    """Each value as many times as its count, joined in row-major order."""
    return torch.from_numpy(np.repeat(values.numpy(), counts.flatten().numpy()))


def run_index(lengths: Tensor) -> Tensor:
    """`[2, 3]` gives `[0, 0, 1, 1, 1]`."""
    return repeated(torch.arange(len(lengths), device="cpu"), lengths)


def true_indices(mask: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask.numpy()))


def select(values: Tensor, index: Tensor) -> Tensor:
    return torch.from_numpy(values.numpy().take(index.numpy()))


def ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    """The runs `start, start + 1, ...` of the given lengths, joined in row-major order."""
    starts, lengths = starts.flatten(), lengths.flatten()
    result = repeated(starts - boundaries(lengths)[:-1], lengths)
    steps = torch.arange(min(len(result), _TILE), device="cpu")
    for first in range(0, len(result), _TILE):
        tile = result[first : first + _TILE]
        tile.add_(steps[: len(tile)]).add_(first)
    return result


def round_up(value: Tensor, multiple: int) -> Tensor:
    return (value + (multiple - 1)) // multiple * multiple
