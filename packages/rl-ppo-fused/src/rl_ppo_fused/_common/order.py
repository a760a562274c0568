"""The fixed order of the head's sums, as the caller gives it."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from .checks import check_count
from .group import Group, size_of


@dataclass(frozen=True)
class FixedOrder:
    """Gives every sum in the head an order that the layout cannot change.

    A chunk's log-probabilities, entropy, hidden gradient and weight-gradient terms then have the
    same bits at any group size and thread count, whichever other chunks are in the call. With
    `product`, the first three are batch-invariant: they depend on the token and the weight alone.

    Attributes:
        chunks: Row boundaries, from 0 to the number of tokens. Each chunk is one tile. With
            `product` they only cut the weight gradient into terms, and are ignored if it is not
            needed.
        leaves: How many equal parts the padded vocabulary has. Each rank holds a power of two of
            them, or all of them.
        product: `product(a, b, *, leaves=1, out=None)` returns `a @ b` in float32, where each
            output's bits depend on its row of `a` and its column of `b` alone, and the inner
            dimension is `leaves` equal parts whose sums are added pairwise. Both operands have the
            weight's dtype, and either may be a transposed view.
        add_weight_product: With `product`, takes the place of any other weight gradient, whose
            terms are otherwise added in chunk order. It is called once per tile of whole chunks, as
            `add_weight_product(grad_logits, hidden, bounds)`. The term of the chunk from `a` to `b`
            in `bounds` is `grad_logits[a:b].T @ hidden[a:b]`, for all of this rank's weight rows.
            The tensors are only valid during the call.
    """

    chunks: Sequence[int]
    leaves: int
    _: KW_ONLY
    product: Callable[..., Tensor] | None = None
    add_weight_product: Callable[[Tensor, Tensor, list[int]], object] | None = None


def check_order(
    order: FixedOrder, tokens: int | None, local_vocab: int, group: Group, weight_grad: bool = False
) -> None:
    """Check that the layout can keep the order. `tokens` is `None` if the logits are given."""
    if not isinstance(order, FixedOrder):
        raise TypeError(f"order must be a FixedOrder, not {type(order).__name__}")
    for name in ("product", "add_weight_product"):
        if (value := getattr(order, name)) is not None and not callable(value):
            raise TypeError(f"order.{name} must be callable, not {type(value).__name__}")
    if order.add_weight_product is not None and order.product is None:
        raise ValueError("order.add_weight_product needs order.product")
    if tokens is not None and (order.product is None or weight_grad):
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
