"""`matmul` as it is defined, one k at a time. The CPU kernels must give these very bits."""

import torch
from torch import Tensor

from .._tree.reference import tree_sum


def matmul(a: Tensor, b: Tensor, leaves: int = 1, parts: int = 1) -> Tensor:
    """Each leaf is one chain of fused multiply-adds from zero. The tree then adds the leaves."""
    # Both become [k, leaf, ...], with k running through a leaf's share of each part in turn.
    lefts, rights = (x.reshape(parts, leaves, -1, x.shape[1]).transpose(1, 2) for x in (a.T, b))
    sums = torch.zeros(leaves, len(a), b.shape[1], dtype=torch.float32)
    for left, right in zip(lefts.flatten(0, 1), rights.flatten(0, 1), strict=True):
        sums = _fused_multiply_add(left[:, :, None].double(), right[:, None].double(), sums)
    return tree_sum(sums)


def _fused_multiply_add(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """`x * y + z` rounded once to float32, for which torch has no operation."""
    product = x * y  # exact, as float64 has room for two float32 significands
    total = product + z
    part = total - product
    error = (product - (total - part)) + (z - part)
    # An inexact float64 sum moves to its odd neighbour, so the second rounding meets no false tie.
    moves = (error != 0) & (total.view(torch.int64) % 2 == 0)
    return torch.where(moves, total.nextafter(error * torch.inf), total).float()
