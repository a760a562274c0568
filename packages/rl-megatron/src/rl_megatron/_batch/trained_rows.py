"""From the model's rows to trained tokens. A shared row feeds one in each of its samples."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class TrainedRows:
    """Picks `rows`, which rise and may repeat. A row's gradient is added up in a fixed order.

    `index_select` would leave that order to a GPU's atomic additions. Here a row's terms are
    added in pairs, then pairs of pairs, so the sum depends on nothing but those terms.
    """

    def __init__(self, rows: np.ndarray, device: torch.device) -> None:
        distinct, firsts, counts = np.unique(rows, return_index=True, return_counts=True)
        turns = np.arange(len(rows)) - np.repeat(firsts, counts)
        self.rows, self.distinct, self.firsts = (
            torch.from_numpy(index).to(device) for index in (rows, distinct, firsts)
        )
        self.pairs: list[tuple[Tensor, Tensor]] = []
        for level in range(int(turns.max(initial=0)).bit_length()):
            later = torch.from_numpy(np.flatnonzero(turns % (2 << level) == 1 << level))
            self.pairs.append(((later - (1 << level)).to(device), later.to(device)))

    def __call__(self, outputs: Tensor) -> Tensor:
        return _Pick.apply(outputs, self)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, picked: TrainedRows) -> Tensor:
        ctx.picked = picked
        ctx.shape = outputs.shape
        return outputs.index_select(0, picked.rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        picked: TrainedRows = ctx.picked
        if picked.pairs:
            sums = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
            for earlier, later in picked.pairs:
                sums.index_copy_(0, earlier, sums[earlier] + sums[later])
            grad = sums[picked.firsts].to(grad.dtype)
        return grad.new_zeros(ctx.shape).index_copy_(0, picked.distinct, grad), None
