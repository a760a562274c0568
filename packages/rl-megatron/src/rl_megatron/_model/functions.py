"""The layers' autograd functions, over `[tokens, width]` tensors and an `Arithmetic`.

Between layers, each TP rank holds its share of the tokens (sequence parallelism). Parameters are
passed only so that autograd calls the backward, which hands their gradients to the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from rl_megatron._model.arithmetic import Arithmetic, Chunks, Matrix


class _Product(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, _, *ctx.call = inputs
        ctx.save_for_backward(x)


class Expand(_Product):
    """A column-parallel product: a share of the tokens in, a share of the columns out."""

    @staticmethod
    def forward(x: Tensor, _: Tensor, matrix: Matrix, math: Arithmetic, chunks: Chunks) -> Tensor:
        return math.expand(math.gather_tokens(x), matrix, chunks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, math, chunks = ctx.call
        math.add_product(matrix, grad, math.gather_tokens(ctx.saved_tensors[0]), chunks)
        return math.contract(grad, matrix, chunks), None, None, None, None


class Contract(_Product):
    """A row-parallel product: a share of the columns in, a share of the tokens out."""

    @staticmethod
    def forward(x: Tensor, _: Tensor, matrix: Matrix, math: Arithmetic, chunks: Chunks) -> Tensor:
        return math.contract(x, matrix, chunks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matrix, math, chunks = ctx.call
        grad = math.gather_tokens(grad)
        math.add_product(matrix, ctx.saved_tensors[0], grad, chunks)
        return math.expand(grad, matrix, chunks), None, None, None, None


class GatedContract(_Product):
    """SwiGLU, then `Contract`. The activation is computed again in the backward, not stored."""

    @staticmethod
    def forward(x: Tensor, _: Tensor, matrix: Matrix, math: Arithmetic, chunks: Chunks) -> Tensor:
        return math.contract(math.swiglu(*x.chunk(2, -1)), matrix, chunks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (matrix, math, chunks) = ctx.saved_tensors, ctx.call
        grad, grad_x = math.gather_tokens(grad), torch.empty_like(x)
        activation = math.swiglu_backward(
            math.expand(grad, matrix, chunks), *x.chunk(2, -1), *grad_x.chunk(2, -1)
        )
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
        return math.row_sums(x.float() * vector)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,), (vector, math) = ctx.saved_tensors, ctx.call
        math.add_rows(vector, grad * x)
        return (grad * vector).to(x.dtype), None, None


class Normalize(Function):
    """RMSNorm over the last dimension, rounded where `transformers` rounds it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: nn.Parameter, eps: float, math: Arithmetic) -> Tensor:
        wide = x.float()
        scale = (math.row_sums(wide * wide) / len(gain) + eps).rsqrt_()
        ctx.save_for_backward(x, scale)
        ctx.call = gain, math
        return (wide * scale).to(x.dtype).mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (x, scale), (gain, math) = ctx.saved_tensors, ctx.call
        normal, grad = x * scale, grad.float()
        terms = grad * normal
        math.add_rows(gain, terms.reshape(-1, len(gain)))
        along = math.row_sums(terms.mul_(gain)) / len(gain)
        return (grad * gain).sub_(normal.mul_(along)).mul_(scale).to(x.dtype), None, None, None


class Rotate(Function):
    """Rotary embedding of `[tokens, heads, head_dim]`; its backward turns the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _turn(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _turn(grad, cos, -sin), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x.roll(x.shape[-1] // 2, -1).mul_(sin).add_(x * cos)
