"""The options of one call that hold for all its tokens."""

from dataclasses import dataclass

from ._group import Group, rank_in
from ._order import FixedOrder


@dataclass(frozen=True)
class Settings:
    group: Group
    local_vocab: int  # ids on each rank; the last shards of a DTensor may have fewer rows
    vocab_size: int  # no token has an id from here on
    entropy: bool = False
    cap: float = 0.0  # the soft cap of the logits before their scale, or 0 for none
    validate: bool = True
    sequence_parallel: bool = False
    tile_tokens: int | None = None
    order: FixedOrder | None = None

    @property
    def first_id(self) -> int:
        return rank_in(self.group) * self.local_vocab

    @property
    def real_columns(self) -> int:
        """How many of this rank's columns are not padding."""
        return min(self.local_vocab, max(0, self.vocab_size - self.first_id))
