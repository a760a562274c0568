"""The interface that every back end implements."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ._plan import Plan


class Backend(ABC):
    """Subclass this to run `attention` on a kernel of your own.

    It computes one rank's queries. Keys from other ranks have been fetched before it is called.
    """

    name: str
    #: Whether it reads `[tokens, heads, head_dim]` views of last stride 1. If not, it gets copies.
    takes_strided: bool = False

    def refusal(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        """Why this back end cannot take such input, or None if it can."""
        return None

    @abstractmethod
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        """The differentiable output, shaped like `q`. The plan has at least one span."""


class SavedQueries(NamedTuple):
    """What the backward pass needs of each query."""

    q: Tensor
    out: Tensor
    d_out: Tensor
    stats: Tensor  # what the forward kernel noted of each row's softmax
