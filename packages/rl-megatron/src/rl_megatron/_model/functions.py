"""The layers' autograd functions, over `[tokens, width]` tensors and an `Arithmetic`.

Autograd never sees a parameter's gradient: each backward hands it to the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from rl_detcollective import matmul
from rl_megatron._model import kernels
from rl_megatron._model.arithmetic import Arithmetic, Chunks
from rl_megatron._model.projection import Projection
from rl_megatron._model.weights import WeightMaker


class _Forgetful:
    """Stands in for autograd's context where there will be no backward."""

    def save_for_backward(self, *_: Tensor) -> None:
        return None


def apply(function: Any, *arguments: Any) -> Tensor:
    """`function.apply`, which without autograd would cost as much as a decoding step's kernel."""
    if torch.is_grad_enabled():
        return function.apply(*arguments)
    return function.forward(_Forgetful(), *arguments)


class Project(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, row: Any) -> Tensor:
        out, narrow = projection.forward(x, row)
        ctx.save_for_backward(x if projection.needs_input else None, *narrow)
        ctx.call = projection, row
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x, *narrow), (projection, row) = ctx.saved_tensors, ctx.call
        grad_x, accumulate = projection.backward(grad, row, narrow)
        accumulate(x)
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
        (x, *narrow), (projection, row, activation) = ctx.saved_tensors, ctx.call
        grad_gated, accumulate = projection.backward(grad, row, narrow)
        grad_x, gated = kernels.gate_backward(grad_gated, x, activation)
        accumulate(gated)
        return grad_x, None, None, None


class Lookup(Function):
    """A vocabulary-parallel embedding. `rows` counts from this rank's first id."""

    @staticmethod
    def forward(
        ctx: Any, table: nn.Parameter, rows: Tensor, math: Arithmetic, chunks: Chunks
    ) -> Tensor:
        ctx.call = table, rows, math, chunks
        nearest = rows.clamp(0, len(table) - 1)
        return math.scatter_tokens(table[nearest].masked_fill_((nearest != rows)[:, None], 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        table, rows, math, chunks = ctx.call
        math.add_lookups(table, rows, math.gather_tokens(grad), chunks)
        return None, None, None, None


class Value(Function):
    """Each row's float32 dot product with a vector, plus a bias, as `[tokens, 1]`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, vector: nn.Parameter, bias: nn.Parameter, math: Arithmetic
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = vector, bias, math
        return matmul(x, vector[:, None]) + bias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (x,), (vector, bias, math) = ctx.saved_tensors, ctx.call
        math.add_rows(vector, grad * x)
        math.add_rows(bias, grad)
        return (grad * vector).to(x.dtype), None, None, None


class Norm:
    """RMSNorm over the last dimension. `sharers` neighbouring TP ranks all get the same rows."""

    def __init__(
        self, make: WeightMaker, math: Arithmetic, part: str, layer: int | None, sharers: int = 1
    ) -> None:
        self.param, self.math = make.of_model([make.spec.tensors[part, layer]], None).param, math
        self.eps, self._offset = make.spec.norm_eps, make.spec.options.norm_offset
        self.counted = slice(math.ranks.tp.rank() % sharers, None, sharers)

    def __call__(self, x: Tensor) -> Tensor:
        return apply(_Normalize, x, self)

    @property
    def gain(self) -> Tensor:
        return self.param.float() + self._offset if self._offset else self.param


class _Normalize(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm) -> Tensor:
        ctx.save_for_backward(x)
        ctx.norm = norm
        return kernels.normalize(x, norm.gain, norm.eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,), norm = ctx.saved_tensors, ctx.norm
        grad_x, terms = kernels.normalize_backward(grad, x, norm.gain, norm.eps)
        if norm.param.requires_grad:
            norm.math.add_rows(norm.param, terms[norm.counted])
        return grad_x, None


class Rotate(Function):
    """Rotary embedding of `[tokens, heads, head_dim]`; its backward turns the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor) -> Tensor:
        ctx.angles = angles
        return kernels.rotate(x, angles)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return kernels.rotate(grad, ctx.angles, -1.0), None
