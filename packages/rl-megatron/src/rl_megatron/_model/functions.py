"""The autograd functions behind `Ops`, over `[tokens, width]` tensors and an `Arithmetic`.

Autograd never sees a parameter's gradient: each backward hands it to the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from rl_detcollective import matmul
from rl_megatron._dist import heap
from rl_megatron._model import kernels
from rl_megatron._model.arithmetic import Arithmetic, Chunks
from rl_megatron._model.projection import Projection


class _NoContext:
    """Stands in for autograd's context where there will be no backward."""

    def save_for_backward(self, *_: Tensor) -> None:
        return None


def apply(function: Any, *arguments: Any) -> Tensor:
    """`function.apply`, which without autograd would cost as much as a decoding step's kernel."""
    if torch.is_grad_enabled():
        return function.apply(*arguments)
    return function.forward(_NoContext(), *arguments)


class Project(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, row: Any) -> Tensor:
        out, narrow = projection.forward(x, row)
        # A norm keeps its input anyway, and is cheap to run again: that saves a sixth of a layer.
        ctx.norm = x.grad_fn if hasattr(x.grad_fn, "is_norm") else None
        ctx.save_for_backward(x if projection.needs_input and ctx.norm is None else None, *narrow)
        ctx.call = projection, row
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, *narrow = ctx.saved_tensors
        projection, row = ctx.call

        def recall_input() -> Tensor:
            return (
                Normalize.again(ctx.norm) if projection.needs_input and ctx.norm is not None else x
            )

        # Otherwise the input is made as late as can be, which lowers the peak of memory.
        early = recall_input() if projection.overlaps else None
        grad_x, accumulate = projection.backward(grad, row, narrow, early)
        accumulate(recall_input() if early is None else early)
        return grad_x, None, None


class GateAndProject(Function):
    """The gated activation, then `Project`. The activation is computed again, not stored."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, row: Any, activation: str) -> Tensor:
        out, narrow = projection.forward(kernels.gate(x, activation), row)
        ctx.save_for_backward(x, *narrow)
        ctx.call = projection, row, activation
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        x, *narrow = ctx.saved_tensors
        projection, row, activation = ctx.call
        grad_gated, accumulate = projection.backward(grad, row, narrow)
        grad_x, gated = kernels.gate_backward(grad_gated, x, activation)
        accumulate(gated)
        return grad_x, None, None, None


class Lookup(Function):
    """A vocabulary-parallel embedding. `rows` counts from this rank's first id."""

    @staticmethod
    def forward(
        ctx: Any, table: nn.Parameter, rows: Tensor, arithmetic: Arithmetic, chunks: Chunks
    ) -> Tensor:
        ctx.call = table, rows, arithmetic, chunks
        # Clamping and masking keep the shapes fixed, so the host need not wait for the device.
        nearest = rows.clamp(0, len(table) - 1)
        return arithmetic.scatter_tokens(table[nearest].masked_fill_((nearest != rows)[:, None], 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        table, rows, arithmetic, chunks = ctx.call
        arithmetic.add_lookups(table, rows, arithmetic.gather_tokens(grad), chunks)
        return None, None, None, None


class Dot(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, vector: nn.Parameter, bias: nn.Parameter, arithmetic: Arithmetic
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = vector, bias, arithmetic
        return matmul(x, vector[:, None]) + bias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        vector, bias, arithmetic = ctx.call
        if vector.requires_grad:
            arithmetic.add_rows(vector, grad * x)
            arithmetic.add_rows(bias, grad)
        return (grad * vector).to(x.dtype), None, None, None


class Normalize(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        param: nn.Parameter,
        eps: float,
        offset: float,
        copies: int,
        arithmetic: Arithmetic,
    ) -> Tensor:
        gain = param.float() + offset if offset else param
        ctx.save_for_backward(x)
        ctx.call = param, gain, eps, copies, arithmetic
        ctx.is_norm = True
        return kernels.normalize(x, gain, eps, heap.temporary_like(x))

    @staticmethod
    def again(ctx: Any) -> Tensor:
        """The output, for a backward pass that comes before the norm's own frees the input."""
        _, gain, eps, *_ = ctx.call
        (x,) = ctx.saved_tensors
        return kernels.normalize(x, gain, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        param, gain, eps, copies, arithmetic = ctx.call
        grad_x, terms = kernels.normalize_backward(grad, x, gain, eps)
        if param.requires_grad:
            # Ranks with the same rows take turns, as the gradient is later summed over TP.
            arithmetic.add_rows(param, terms[arithmetic.ranks.tp.rank() % copies :: copies])
        return grad_x, None, None, None, None, None


class Expand(Function):
    """Repeats a vector, so that its gradient comes back as one term for each repeat."""

    @staticmethod
    def forward(ctx: Any, param: nn.Parameter, shape: torch.Size, arithmetic: Arithmetic) -> Tensor:
        ctx.call = param, arithmetic
        return param.detach().expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        param, arithmetic = ctx.call
        arithmetic.add_rows(param, grad.reshape(-1, *param.shape))
        return None, None, None


class RowSum(Function):
    """A product with a square matrix of ones, which is its own transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        sums = matmul(x.flatten(0, -2), x.new_ones(x.shape[-1], 1))
        return sums.to(x.dtype).view(*x.shape[:-1], 1).expand_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return RowSum.forward(ctx, grad)


class Rotate(Function):
    """Rotary embedding of `[tokens, heads, head_dim]`; its backward turns the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor) -> Tensor:
        ctx.angles = angles
        return kernels.rotate(x, angles)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return kernels.rotate(grad, ctx.angles, -1.0), None


class AttachGradient(Function):
    """Passes `x` on, and gives `other` a gradient that is known in advance: an auxiliary loss's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.gradient, None
