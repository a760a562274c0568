"""Moving rows and columns between ranks, with gradients that move back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from rl_megatron._model.arithmetic import Arithmetic


def exchange(x: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send each rank of the group its number of the next rows."""
    return _Exchange.apply(x, sent, received, group)


class _Exchange(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.back = received, sent, group
        out = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return exchange(grad, *ctx.back), None, None, None


class Widen(Function):
    """Joins the columns of each run of `sharers` TP ranks, on all of them.

    Unless `is_partial`, they go on to compute the same, so each has the whole gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, arithmetic: Arithmetic, sharers: int, is_partial: bool
    ) -> Tensor:
        ctx.call = arithmetic, sharers, is_partial
        return _of_sharers(x, arithmetic, sharers).movedim(0, 1).flatten(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arithmetic, sharers, is_partial = ctx.call
        grad = _of_sharers(grad, arithmetic, sharers).sum(0) if is_partial else grad
        return _own_columns(grad, arithmetic, sharers), None, None, None


class Narrow(Function):
    """Undoes `Widen`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, arithmetic: Arithmetic, sharers: int) -> Tensor:
        ctx.call = arithmetic, sharers
        return _own_columns(x, arithmetic, sharers)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _of_sharers(grad, *ctx.call).movedim(0, 1).flatten(1), None, None


class ShareOut(Function):
    """From this TP rank's tokens to all tokens, with `copies` copies of their columns."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, arithmetic: Arithmetic, copies: int) -> Tensor:
        ctx.call = arithmetic, copies
        return arithmetic.gather_tokens(x).repeat(1, copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arithmetic, copies = ctx.call
        # As a product, the sum over all ranks' copies gets the order of a "column" layer's.
        ones = torch.eye(grad.shape[1] // copies, dtype=grad.dtype, device=grad.device)
        partial = arithmetic.product(grad, ones.repeat(copies, 1), 1)
        return arithmetic.scatter_tokens(partial).to(grad.dtype), None, None


def _of_sharers(x: Tensor, arithmetic: Arithmetic, sharers: int) -> Tensor:
    first = arithmetic.ranks.tp.rank() // sharers * sharers
    return arithmetic.gather_tokens(x[None])[first : first + sharers]


def _own_columns(x: Tensor, arithmetic: Arithmetic, sharers: int) -> Tensor:
    return x.chunk(sharers, 1)[arithmetic.ranks.tp.rank() % sharers].clone()
