"""The tree as it is defined. It shares no code with the fast forms that it checks."""

import torch
from torch import Tensor


def tree_sum(leaves: Tensor) -> Tensor:
    """Add neighbours along dimension 0, level by level. An odd one out moves up unchanged."""
    while len(leaves) > 1:
        paired = len(leaves) // 2 * 2
        leaves = torch.cat([leaves[0:paired:2] + leaves[1:paired:2], leaves[paired:]])
    return leaves[0]
