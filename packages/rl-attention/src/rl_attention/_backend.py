"""The interface that every back end implements."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ._layout import Layout
from ._plan import Plan


class Backend(ABC):
    """Attention on one rank, over keys that are already there."""

    name: str
    #: Whether it reads `[tokens, heads, head_dim]` views of last stride 1. If not, it gets copies.
    takes_strided: bool = False

    def refusal(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        """Why this back end cannot take such input, or None if it can."""
        return None

    @abstractmethod
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        """The differentiable output, shaped like `q`. The plan has at least one span."""


class Queries(NamedTuple):
    """What the backward pass needs of each query."""

    q: Tensor
    out: Tensor
    d_out: Tensor
    lse: Tensor  # [tokens, heads], float32 or wider


class Side(NamedTuple):
    """Queries and keys for the backward pass, and the plan that pairs them."""

    queries: Queries
    k: Tensor
    v: Tensor
    plan: Plan


class ExactBackend(Backend):
    """A back end that can also fix the order of every sum by position."""

    def exact_refusal(self, device: torch.device) -> str | None:
        """Why exact mode is not available on `device`, or None if it is."""
        return None

    @abstractmethod
    def exact_forward(
        self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, chunk: int
    ) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp."""

    @abstractmethod
    def exact_backward(
        self, side: Side, k: Tensor, v: Tensor, layout: Layout, scale: float, chunk: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of this rank's queries and of its own `k` and `v`.

        `side` pairs those queries with the keys they fetched. Every rank of `layout` takes part.
        """
