"""The checked options of one call to the output layer."""

from dataclasses import dataclass

from ._group import Group
from ._order import FixedOrder


@dataclass(frozen=True)
class HeadSettings:
    group: Group
    vocab_size: int
    entropy: bool
    sequence_parallel: bool
    tile_tokens: int | None
    order: FixedOrder | None
