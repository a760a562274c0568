"""Samples laid end to end in one flat tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._common.checks import ID_DTYPES, check_tensor

Lengths = Tensor | Sequence[int]


@dataclass(frozen=True)
class Ragged:
    """Lengths and mask, held on the CPU so that a sample's sums have one order on any device."""

    lengths: Tensor  # [samples], int64
    trained: Tensor  # [tokens], bool

    @classmethod
    def of(cls, lengths: Lengths, mask: Tensor | None, tokens: int | None = None) -> "Ragged":
        sizes = torch.as_tensor(lengths).cpu()
        check_tensor("lengths", sizes, ("samples",), ID_DTYPES if sizes.numel() else None)
        if (sizes < 0).any():
            raise ValueError(f"lengths must not be negative, but one is {int(sizes.min())}")
        total = int(sizes.sum())
        if tokens is not None and total != tokens:
            raise ValueError(f"lengths add up to {total}, but there are {tokens} tokens")
        if mask is None:
            return cls(sizes.long().contiguous(), torch.ones(total, dtype=torch.bool, device="cpu"))
        check_tensor("mask", mask, (total,))
        if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
            raise ValueError("mask must hold only zeros and ones")
        return cls(sizes.long().contiguous(), mask.bool().cpu().contiguous())

    def on_trained(self, name: str, values: Tensor) -> Tensor:
        """`values` in float64, with 0 at masked tokens, whatever those held."""
        check_tensor(name, values, tuple(self.trained.shape))
        return torch.where(self.trained, values.detach().cpu().double(), 0.0)
