"""What the layers need to know about the packed tokens that they are given."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rl_megatron._dist.ranks import Ranks
from rl_megatron._model.arithmetic import Chunks
from rl_megatron._model.exchange import exchange
from rl_megatron._model.row_images import ImagePiece


@dataclass(frozen=True)
class Row:
    """One micro-batch, or one step of the sampler. Filler brings it to a multiple of TP.

    Attributes:
        tokens: How many are real. They come first.
        attend: `Ops.attend` for the real tokens. It knows which keys each of them sees.
        chunks: `None` unless a gradient is to be summed in exact mode.
        routed: The experts to replay, `[tokens, expert layers, top k]`; -1 where there are none.
        uses: Where the experts' load is counted, the number of samples that have each token.
        auxiliary_gradient: The balancing loss's, for a router's probabilities at one such use.
        loads: Each expert layer leaves here its experts' counts of this rank's tokens.
        images: The features of the tokens that stand for images.
        recurrence: For recurrent layers, the batch's `Packing` or the sampler's `StepStates`.
        is_padded: Whether it is a short step of the sampler, of one size on all EP ranks.
    """

    ranks: Ranks
    tokens: int
    attend: Callable[..., Tensor]
    chunks: Chunks | None = None
    routed: Tensor | None = None
    uses: Tensor | None = None
    auxiliary_gradient: Tensor | None = None
    loads: dict[int, Tensor] = field(default_factory=dict)
    images: Sequence[ImagePiece] = ()
    recurrence: Any = None
    is_padded: bool = False

    @functools.cached_property
    def share(self) -> "Share":
        return Share(self.tokens, self.chunks, self.ranks)


class Share:
    """The real tokens for which this TP rank applies a weight that TP does not cut.

    Between layers each rank holds equally many. That would cut a chunk, and so a term of the
    weight's gradient, so in exact mode the shares' edges move to those of chunks.

    Attributes:
        held: How many rows each rank has between layers, filler included.
        rows: Which of the row's tokens.
        chunks: The chunks among them, counted from the first.
    """

    def __init__(self, tokens: int, chunks: Chunks | None, ranks: Ranks) -> None:
        self._ranks = ranks
        size, rank = ranks.tp.size(), ranks.tp.rank()
        self.held = max(1, -(-tokens // size))
        even = edges = [min(tokens, self.held * at) for at in range(size + 1)]
        if chunks:
            ends = [0, *(chunk.stop for chunk in chunks)]
            edges = [ends[bisect.bisect_left(ends, edge)] for edge in even]
        self.rows = slice(edges[rank], edges[rank + 1])
        self.chunks = [
            slice(chunk.start - edges[rank], chunk.stop - edges[rank])
            for chunk in chunks or ()
            if edges[rank] <= chunk.start < edges[rank + 1]
        ]
        self._real = even[rank + 1] - even[rank]
        self._moves = edges != even  # the same on all TP ranks, which then exchange rows together
        self._sent = _overlaps(even, rank, edges)
        self._received = _overlaps(edges, rank, even)
        self._has_chunks = chunks is not None

    def take(self, x: Tensor) -> Tensor:
        """From this rank's equal share of the row."""
        x = x[: self._real] if self._real < self.held else x
        return exchange(x, self._sent, self._received, self._ranks.tp) if self._moves else x

    def give_back(self, x: Tensor) -> Tensor:
        x = exchange(x, self._received, self._sent, self._ranks.tp) if self._moves else x
        return F.pad(x, (0, 0, 0, self.held - self._real)) if self._real < self.held else x

    @functools.cached_property
    def chunk_numbers(self) -> tuple[Tensor, int] | None:
        """Each token's chunk, and the most chunks that any EP rank has. They ask this together."""
        if not self._has_chunks:
            return None
        device = self._ranks.device
        most = max(1, len(self.chunks))
        if self._ranks.ep.size() > 1:
            dist.all_reduce(
                found := torch.tensor(most, device=device), dist.ReduceOp.MAX, self._ranks.ep
            )
            most = int(found)
        sizes = np.array([chunk.stop - chunk.start for chunk in self.chunks], np.int64)
        numbers = torch.from_numpy(np.arange(len(sizes)).repeat(sizes))
        return numbers.to(device, non_blocking=True), most


def _overlaps(own: list[int], rank: int, others: list[int]) -> list[int]:
    first, end = own[rank : rank + 2]
    return [max(0, min(end, b) - max(first, a)) for a, b in itertools.pairwise(others)]
