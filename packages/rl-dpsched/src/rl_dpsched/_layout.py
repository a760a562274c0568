"""The parallel sizes, the limit on a micro-batch, and the padding they imply."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Literal

from rl_dpsched._checks import MAX_LENGTH, MAX_MICRO_BATCHES, round_up, whole_number


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a step is split over devices, and how much one micro-batch may hold.

    Give `max_tokens_per_gpu` for dynamic batches or `micro_batch_size` for static ones. With
    neither, a micro-batch has no limit.

    Attributes:
        dp: Data-parallel ranks.
        cp: Context-parallel ranks. Above 1, each sample is padded to a multiple of `2 * cp`.
        tp: Tensor-parallel ranks that shard the sequence. Each device's share of a micro-batch is
            padded to a multiple of `tp`. Leave it at 1 without sequence parallelism.
        micro_batch_group: A rank's number of micro-batches is a multiple of this. With virtual
            pipeline stages, pass Megatron's `microbatch_group_size_per_vp_stage`.
        max_tokens_per_gpu: Tokens on one device in a micro-batch, padding included. A longer
            sample sits alone.
        micro_batch_size: The most samples in a micro-batch.
        chunk: Exact mode's chunk. Samples and their context-parallel pieces are padded to whole
            chunks: to a multiple of `chunk`, or of `2 * cp * chunk` when `cp > 1`.
        pad_multiple: Each device's share of a micro-batch is also padded to a multiple of this.
            Pass `tp * chunk` if sequence-parallel shards must hold whole chunks.
        pad_to: `"longest"` for a trainer that pads and does not pack: a micro-batch then holds, and
            costs, its number of samples times its longest.
    """

    dp: int = 1
    cp: int = 1
    tp: int = 1
    micro_batch_group: int = 1
    max_tokens_per_gpu: int | None = None
    micro_batch_size: int | None = None
    chunk: int = 1
    pad_multiple: int = 1
    pad_to: Literal["longest"] | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "pad_to":
                if value not in (None, "longest"):
                    raise ValueError(f'pad_to must be "longest" or None, got {value!r}')
            elif value is not None or field.default is not None:
                number = whole_number(field.name, value, most=MAX_LENGTH)
                object.__setattr__(self, field.name, number)
        if self.max_tokens_per_gpu is not None and self.micro_batch_size is not None:
            raise ValueError("give max_tokens_per_gpu or micro_batch_size, not both")
        if self.dp * self.micro_batch_group > MAX_MICRO_BATCHES:
            raise ValueError(
                f"dp * micro_batch_group must be at most {MAX_MICRO_BATCHES}, "
                f"got {self.dp} * {self.micro_batch_group}"
            )
        if self.sample_multiple > MAX_LENGTH:
            raise ValueError(f"2 * cp * chunk must be at most {MAX_LENGTH}")

    @property
    def sample_multiple(self) -> int:
        """What each sample's length is rounded up to."""
        # Zigzag CP cuts a sample into two pieces for each rank, to even out causal attention.
        return self.chunk * (2 * self.cp if self.cp > 1 else 1)

    @property
    def micro_batch_multiple(self) -> int:
        """What a micro-batch's tokens, over all context-parallel ranks, are rounded up to."""
        # The filler is cut in a zigzag like any sample, so a device's share of it is even.
        return self.cp * math.lcm(self.tp, self.pad_multiple, min(self.cp, 2))

    @property
    def token_cap(self) -> int | None:
        """`max_tokens_per_gpu * cp`, the most tokens in a micro-batch; None without that limit."""
        return None if self.max_tokens_per_gpu is None else self.max_tokens_per_gpu * self.cp

    def padded_length(self, length: int) -> int:
        """The tokens that a sample takes up."""
        return round_up(length, self.sample_multiple)

    def micro_batch_tokens(self, lengths: Iterable[int]) -> int:
        """The tokens, with all padding, of a micro-batch of samples with these lengths."""
        padded = list(map(self.padded_length, lengths))
        tokens = len(padded) * max(padded, default=0) if self.pad_to else sum(padded)
        return round_up(tokens, self.micro_batch_multiple)
