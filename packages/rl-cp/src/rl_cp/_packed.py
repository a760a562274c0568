"""Token ids packed into one rank's row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._batch import Batch
from ._inputs import Integers, Ragged, integer, integers
from ._layout import Layout
from ._shard import Shard


class Packed(Shard):
    """A `Shard` with its token ids: what one rank feeds the model for one micro-batch.

    Args:
        samples: Each whole sample's ids, prompt then response, as a list or tensor.
        response_lengths, loss_masks: As for `Batch`.
        pad_id: The id of padding. It may be a real id too: masks come from lengths alone.
        layout, pad, multiple_of, min_tokens, device: As for `Shard`.

    Attributes:
        tokens: `[T]`, int64.
        targets: `[T]`, the next token of the same sample, whichever rank holds it, or `pad_id`
            where there is none. The head's targets are `targets[trained_index]`.
    """

    def __init__(
        self,
        samples: Sequence[Integers],
        response_lengths: Integers,
        layout: Layout,
        *,
        loss_masks: Ragged | None = None,
        pad_id: int = 0,
        pad: bool = True,
        multiple_of: int = 1,
        min_tokens: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        pad_id = integer("pad_id", pad_id, -(2**63))
        rows = [integers(f"sample {i}: the tokens", ids) for i, ids in enumerate(samples)]
        batch = Batch([len(row) for row in rows], response_lengths, loss_masks)
        super().__init__(
            batch, layout, pad=pad, multiple_of=multiple_of, min_tokens=min_tokens, device=device
        )
        ids = torch.cat(rows) if rows else batch.total_lengths.new_zeros(0)
        # Shifted before sharding, since the next token may be on another rank.
        following = ids.roll(-1).index_fill_(0, batch.total_lengths.cumsum(0) - 1, pad_id)
        self.tokens: Tensor = self.take(ids, pad_id)
        self.targets: Tensor = self.take(following, pad_id)
