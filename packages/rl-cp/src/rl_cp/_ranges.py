"""Index arithmetic on ragged runs, without a loop over them."""

import torch
from torch import Tensor


def boundaries(lengths: Tensor) -> Tensor:
    """`[2, 3]` gives `[0, 2, 5]`."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    """The runs `start, start + 1, ...` of the given lengths, joined in row-major order."""
    starts, lengths = starts.flatten(), lengths.flatten()
    shifts = (starts - boundaries(lengths)[:-1]).repeat_interleave(lengths)
    return shifts.add_(torch.arange(len(shifts), device=shifts.device))


def round_up(value: Tensor, multiple: int) -> Tensor:
    return (value + (multiple - 1)) // multiple * multiple
