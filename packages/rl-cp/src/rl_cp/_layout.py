"""Which positions of a sample sit on which context-parallel rank."""

from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ._inputs import integer
from ._ranges import round_up

Kind = Literal["zigzag", "contiguous"]
Length = TypeVar("Length", int, Tensor)


@dataclass(frozen=True)
class Layout:
    """How every sample is cut over `cp_size` ranks, seen from rank `cp_rank`.

    `"zigzag"` cuts a sample into `2 * cp_size` equal chunks and gives rank `r` chunks `r` and
    `2 * cp_size - 1 - r`, which evens out causal attention. `"contiguous"` cuts it into `cp_size`
    chunks and gives rank `r` chunk `r`. The chunk size is rounded up to a multiple of `alignment`,
    so every cut falls on such a multiple of the sample's own positions.
    """

    cp_size: int = 1
    cp_rank: int = 0
    kind: Kind = "zigzag"
    alignment: int = 1

    def __post_init__(self) -> None:
        for name, minimum in (("cp_size", 1), ("cp_rank", 0), ("alignment", 1)):
            object.__setattr__(self, name, integer(name, getattr(self, name), minimum))
        if self.cp_rank >= self.cp_size:
            raise ValueError(f"cp_rank {self.cp_rank} is outside a group of {self.cp_size}")
        if self.kind not in ("zigzag", "contiguous"):
            raise ValueError(f"kind must be 'zigzag' or 'contiguous', not {self.kind!r}")

    @classmethod
    def from_group(
        cls, group: dist.ProcessGroup | None, kind: Kind = "zigzag", alignment: int = 1
    ) -> "Layout":
        """This process's layout in a CP group. `None` means no context parallelism."""
        if group is None:
            return cls(1, 0, kind, alignment)
        return cls(dist.get_world_size(group), dist.get_rank(group), kind, alignment)

    @property
    def chunks(self) -> tuple[int, ...]:
        """The numbers of the chunks that this rank holds, in the order it holds them."""
        if self.kind == "contiguous":
            return (self.cp_rank,)
        return (self.cp_rank, 2 * self.cp_size - 1 - self.cp_rank)

    def chunk_size(self, total_length: Length) -> Length:
        """The tokens in each chunk of a sample, padding included."""
        step = len(self.chunks) * self.cp_size * self.alignment
        return (total_length + (step - 1)) // step * self.alignment


def local_spans(layout: Layout, total_lengths: Tensor, pad: bool) -> tuple[Tensor, Tensor]:
    """First position and length of each chunk that this rank holds: both `[samples, chunks]`."""
    size = layout.chunk_size(total_lengths)[:, None]
    starts = size * torch.tensor(layout.chunks, device=size.device)
    if pad and layout.cp_size > 1:
        return starts, size.expand_as(starts)
    # One rank makes no cut, so its padding only serves the alignment.
    ends = round_up(total_lengths, layout.alignment) if pad else total_lengths
    return starts, (ends[:, None] - starts).clamp(min=0).minimum(size)


def scored_spans(
    layout: Layout, total_lengths: Tensor, response_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Like `local_spans`, for the positions whose output scores a response token."""
    starts, lengths = local_spans(layout, total_lengths, pad=False)
    stop = (total_lengths - 1)[:, None]  # the last position has no next token to score
    first = starts.maximum(stop - response_lengths[:, None])
    return first, ((starts + lengths).minimum(stop) - first).clamp(min=0)


def scored_responses(
    layout: Layout, total_lengths: Tensor, response_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """The tokens that `scored_spans` score, counted along the concatenated responses."""
    first, lengths = scored_spans(layout, total_lengths, response_lengths)
    return first + (response_lengths.cumsum(0) - total_lengths + 1)[:, None], lengths
