"""TP's exchanges beside the products that they feed, or that feed them.

Only a product's rows or columns are cut, and never its sums, so exact mode keeps its bits.
"""

import torch
from torch import Tensor

from rl_megatron._model.arithmetic import Arithmetic

# A piece must keep the device busy while the host launches the next: about 80 µs on an H100.
PIECE_FLOPS = 5e10
_MOST_PIECES = 4
_ALIGNMENT = 16  # columns, for wide loads and stores


def gather_and_multiply(share: Tensor, b: Tensor, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
    """All TP ranks' tokens, and their product with `b`."""
    tp = arithmetic.ranks.tp
    if _pieces(len(share) * tp.size(), b, arithmetic) == 1:
        tokens = arithmetic.gather_tokens(share)
        return tokens, arithmetic.product(tokens, b)
    gathered = arithmetic.start_gather(share)
    out = share.new_empty(len(share) * tp.size(), b.shape[1])
    start = len(share) * tp.rank()
    end = start + len(share)
    # This rank's own tokens are here already.
    arithmetic.product_into(out[start:end], share, b)
    tokens = gathered()
    for rows in (slice(0, start), slice(end, len(out))):
        if rows.start < rows.stop:
            arithmetic.product_into(out[rows], tokens[rows], b)
    return tokens, out


def multiply_and_scatter(a: Tensor, b: Tensor, parts: int, arithmetic: Arithmetic) -> Tensor:
    """The sum of all TP ranks' `a @ b`, for this rank's share of the tokens."""
    pieces = _pieces(len(a), b, arithmetic)
    if pieces == 1:
        return arithmetic.scatter_tokens(arithmetic.product(a, b, parts))
    width = -(-b.shape[1] // (pieces * _ALIGNMENT)) * _ALIGNMENT
    # Each run of columns is summed over the ranks while the next one is multiplied.
    sums = [arithmetic.start_scatter(arithmetic.product(a, x, parts)) for x in b.split(width, 1)]
    return torch.cat([wait() for wait in sums], 1)


def _pieces(tokens: int, b: Tensor, arithmetic: Arithmetic) -> int:
    """It follows from shapes alone, so all TP ranks make the same exchanges."""
    # On a CPU the exchanges would only take cores from the products.
    if arithmetic.ranks.device.type != "cuda" or arithmetic.ranks.tp.size() == 1:
        return 1
    return max(1, min(_MOST_PIECES, int(2 * tokens * b.numel() / PIECE_FLOPS)))
