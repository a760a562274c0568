"""The fixed order of the head's sums, as the caller gives it."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ._checks import check_count
from ._group import Group, size_of


@dataclass(frozen=True)
class FixedOrder:
    """Gives every sum in the head an order that the layout cannot change.

    A chunk's log-probabilities, entropy, hidden gradient and weight-gradient terms then have the
    same bits at any group size and thread count, whichever other chunks are in the call.

    Attributes:
        chunks: Row boundaries, from 0 to the number of tokens. Each chunk is one tile.
        leaves: How many equal parts the padded vocabulary has. Each rank holds a power of two of
            them, or all of them.
        add_weight_grad: Called as `add_weight_grad(first_local_row, term)` with each chunk's
            float32 gradient for each block of this rank's weight rows, padding excepted, in place
            of any other weight gradient. It may keep or change `term`. Calls for disjoint rows may
            come from several threads at once. With `None`, terms are added up in chunk order.
    """

    chunks: Sequence[int]
    leaves: int
    add_weight_grad: Callable[[int, Tensor], object] | None = None


def check_order(order: FixedOrder, tokens: int, local_vocab: int, group: Group) -> None:
    if not isinstance(order, FixedOrder):
        raise TypeError(f"order must be a FixedOrder, not {type(order).__name__}")
    edges = [operator.index(edge) for edge in order.chunks]
    if not edges or edges[0] != 0 or edges[-1] != tokens or edges != sorted(edges):
        raise ValueError(
            f"order.chunks must run from 0 to the number of tokens, {tokens}, and never fall"
        )
    check_count("order.leaves", order.leaves)
    ranks = size_of(group)
    held, left_over = divmod(order.leaves, ranks)
    if left_over or (ranks > 1 and held & (held - 1)):
        raise ValueError(
            f"{order.leaves} leaves cannot be shared by {ranks} ranks in a fixed order: "
            "each must hold the same power of two of them"
        )
    if local_vocab % held:
        raise ValueError(
            f"the padded vocabulary, {local_vocab * ranks}, must be a multiple of "
            f"order.leaves, {order.leaves}"
        )
