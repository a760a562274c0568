"""The layers' autograd functions, over `[tokens, width]` tensors and an `Arithmetic`.

Between layers, each TP rank holds its share of the tokens (sequence parallelism). Parameters are
passed only so that autograd calls the backward, which hands their gradients to the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from rl_detcollective import matmul
from rl_megatron._model import kernels
from rl_megatron._model.arithmetic import Arithmetic, Chunks, Matrix


class _Forgetful:
    """Stands in for autograd's context where there will be no backward."""

    def save_for_backward(self, *_: Tensor) -> None:
        return None


def apply(function: Any, *arguments: Any) -> Tensor:
    """`function.apply`, which without autograd would cost as much as a decoding step's kernel."""
    if torch.is_grad_enabled():
        return function.apply(*arguments)
    return function.forward(_Forgetful(), *arguments)


class Expand(Function):
    """A column-parallel product: a share of the tokens in, a share of the columns out."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Tensor, matrix: Matrix, math: Arithmetic, chunks: Chunks
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = matrix, math, chunks
        return math.expand(math.gather_tokens(x), matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, math, chunks = ctx.call
        math.add_product(matrix, grad, math.gather_tokens(ctx.saved_tensors[0]), chunks)
        return math.contract(grad, matrix), None, None, None, None


class Contract(Function):
    """A row-parallel product: a share of the columns in, a share of the tokens out."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Tensor, matrix: Matrix, math: Arithmetic, chunks: Chunks
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = matrix, math, chunks
        return math.contract(x, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, math, chunks = ctx.call
        grad = math.gather_tokens(grad)
        math.add_product(matrix, ctx.saved_tensors[0], grad, chunks)
        return math.expand(grad, matrix), None, None, None, None


class GatedContract(Function):
    """SwiGLU, then `Contract`. The activation is computed again in the backward, not stored."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Tensor, matrix: Matrix, math: Arithmetic, chunks: Chunks
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = matrix, math, chunks
        return math.contract(kernels.swiglu(x), matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (matrix, math, chunks) = ctx.saved_tensors, ctx.call
        grad = math.gather_tokens(grad)
        grad_x, activation = kernels.swiglu_backward(math.expand(grad, matrix), x)
        math.add_product(matrix, activation, grad, chunks)
        return grad_x, None, None, None, None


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


class AddBias(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: nn.Parameter, math: Arithmetic) -> Tensor:
        ctx.call = bias, math
        return x + bias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        bias, math = ctx.call
        math.add_rows(bias, grad)
        return grad, None, None


class Dot(Function):
    """Each row's float32 dot product with a vector, as `[tokens, 1]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, vector: nn.Parameter, math: Arithmetic) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = vector, math
        return matmul(x, vector[:, None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,), (vector, math) = ctx.saved_tensors, ctx.call
        math.add_rows(vector, grad * x)
        return (grad * vector).to(x.dtype), None, None


class Normalize(Function):
    """RMSNorm over the last dimension."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: nn.Parameter, eps: float, math: Arithmetic) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = gain, eps, math
        return kernels.normalize(x, gain, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (x,), (gain, eps, math) = ctx.saved_tensors, ctx.call
        grad_x, terms = kernels.normalize_backward(grad, x, gain, eps)
        math.add_rows(gain, terms)
        return grad_x, None, None, None


class Rotate(Function):
    """Rotary embedding of `[tokens, heads, head_dim]`; its backward turns the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor) -> Tensor:
        ctx.angles = angles
        return kernels.rotate(x, angles)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return kernels.rotate(grad, ctx.angles, -1.0), None
