"""Every sum that the layers take, in whatever order is fastest. `exact.py` fixes the orders.

Parameter gradients go straight into Megatron's float32 `main_grad`, so autograd never holds a
weight-sized temporary.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_detcollective import matmul
from rl_megatron._dist.megatron import finalize_model_grads
from rl_megatron._dist.ranks import Ranks
from rl_megatron._model.weights import Weight

Chunks = Sequence[slice]
# Up to this many rows, as in decoding, `matmul` is faster than a CPU's BLAS.
_FEW_ROWS = 64


@dataclass(frozen=True)
class Matrix:
    """A weight and how TP cuts it. `parts` is 2 where gate and up projections are stacked."""

    param: nn.Parameter
    split_dim: int = 0
    parts: int = 1

    def split_first(self, tensor: Tensor) -> Tensor:
        """The weight or its gradient, seen as `[split, whole]`."""
        return tensor.T if self.split_dim else tensor


def main_grad(param: nn.Parameter) -> Tensor:
    return vars(param)["main_grad"]


def widened(x: Tensor) -> Tensor:
    """A product's operand. Most CPUs multiply bfloat16 matrices ten times slower than float32."""
    return x if x.is_cuda else x.float()


def product32(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.dtype == torch.float32 else torch.mm(a, b, out_dtype=torch.float32)


def _as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


class Arithmetic:
    exact_chunk: int | None = None

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def product(self, a: Tensor, b: Tensor, parts: int = 0) -> Tensor:
        """`a @ b`, perhaps in float32. With `parts`, TP has cut the inner sum."""
        if a.is_cpu and len(a) <= _FEW_ROWS:
            return matmul(a, b)
        return widened(a) @ widened(b)

    def expand(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`[tokens, whole]` to this rank's `[tokens, split]`."""
        weight = matrix.param if matrix.split_dim else matrix.param.T
        return _as_dtype(self.product(x, weight), x.dtype)

    def contract(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Each rank's `[tokens, split]` to this rank's share of the tokens, `[share, whole]`."""
        partial = self.product(x, matrix.split_first(matrix.param), matrix.parts)
        return _as_dtype(self.scatter_tokens(partial), x.dtype)

    def add_product(self, matrix: Matrix, split: Tensor, whole: Tensor, chunks: Chunks) -> None:
        """Add `split.T @ whole` to the weight's gradient."""
        left, right = (whole, split) if matrix.split_dim else (split, whole)
        left, right, grad = widened(left).T, widened(right), main_grad(matrix.param)
        if left.dtype == grad.dtype:
            grad.addmm_(left, right)
        else:
            grad.add_(product32(left, right))

    def add_rows(self, param: nn.Parameter, terms: Tensor) -> None:
        """Add each row of `terms` to a vector's gradient."""
        main_grad(param).add_(terms.sum(0, dtype=torch.float32))

    def add_lookups(self, param: nn.Parameter, rows: Tensor, terms: Tensor, chunks: Chunks) -> None:
        """Add each term to its row of an embedding's gradient, if this rank holds that row."""
        held = (rows >= 0) & (rows < len(param))
        main_grad(param).index_add_(0, rows[held], terms[held].float())

    def gather_tokens(self, share: Tensor) -> Tensor:
        if (size := self.ranks.tp.size()) == 1:
            return share
        tokens = share.new_empty(len(share) * size, *share.shape[1:])
        dist.all_gather_into_tensor(tokens, share.contiguous(), group=self.ranks.tp)
        return tokens

    def scatter_tokens(self, partial: Tensor) -> Tensor:
        """The sum over TP ranks, for this rank's share of the tokens."""
        if (size := self.ranks.tp.size()) == 1:
            return partial
        share = partial.new_empty(len(partial) // size, *partial.shape[1:])
        dist.reduce_scatter_tensor(share, partial.contiguous(), group=self.ranks.tp)
        return share

    def finish_gradients(self, stages: Sequence[nn.Module], weights: Sequence[Weight]) -> None:
        """Add up the ranks' gradients. With no token count, Megatron divides by nothing."""
        finalize_model_grads(list(stages), None)

    def gradient_norm(self, weights: Sequence[Weight]) -> float:
        total = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        for weight in weights:
            if weight.is_counted_here(self.ranks):
                owned = main_grad(weight.param).view(-1)[weight.owned]
                # One long float32 sum, as in Megatron's own norm, loses several digits on a CPU.
                for piece in owned.split(1 << (26 if owned.is_cuda else 16)):
                    total += piece @ piece
        dist.all_reduce(total)
        return math.sqrt(total.item())
