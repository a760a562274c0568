"""A weight's product with some tokens, for each way in which ranks share out a weight.

Between layers each TP rank holds an equal share of the tokens (sequence parallelism).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_detcollective import matmul
from rl_megatron._errors import InputError
from rl_megatron._model.arithmetic import FEW_ROWS, Arithmetic
from rl_megatron._model.cuda_overlap import gather_and_multiply, multiply_and_scatter
from rl_megatron._model.row import Row
from rl_megatron._model.weights import Weight

# Takes the product's input, and adds to the weight's gradient.
Accumulate = Callable[[Tensor], None]


class Groups(NamedTuple):
    """Rows sorted by expert: the edges of each expert's, and of each of its gradient's terms."""

    bounds: Tensor
    term_bounds: Tensor


class Matrix:
    """Every TP rank holds all of it, and applies it to its own tokens."""

    def __init__(self, weight: Weight, arithmetic: Arithmetic) -> None:
        self.param = weight.param
        self.arithmetic = arithmetic
        self._weight = weight

    def transposed(self, x: Tensor, bounds: Tensor | None = None) -> Any:
        """The weight, ready for its product with `x`. Experts come with their rows' `bounds`."""
        if (packed := self._weight.packed) is None:
            return self.param.mT
        # Every arithmetic takes rl-detcollective's product for these, and that unpacks as it goes.
        is_short = len(x) * self.arithmetic.ranks.tp.size() <= FEW_ROWS
        if x.is_cpu and (is_short or bounds is not None):
            return packed.deferred(self.param)
        return packed.unpack(self.param, bounds).mT

    def forward(self, x: Tensor, row: Any) -> Tensor:
        return _as_dtype(self.arithmetic.product(x, self.transposed(x)), x.dtype)

    def add_forward(self, out: Tensor, x: Tensor, row: Any) -> None:
        """Add the product to `out`, which is `[tokens, slabs, columns]`."""
        out.add_(self.forward(x, row).view_as(out))

    def backward(self, grad: Tensor, row: Any) -> tuple[Tensor, Accumulate]:
        """The input's gradient. The input itself is asked for later, so it can be recomputed."""
        if len(grad) != row.share.held:
            raise InputError(
                'a "replicated" Linear takes a TP rank\'s own tokens, so it cannot come between a '
                '"column" one and a "row" one'
            )

        def accumulate(x: Tensor) -> None:
            self.arithmetic.add_outer(
                self.param, row.share.take(grad), row.share.take(x), row.share.chunks
            )

        return _as_dtype(self.arithmetic.product(grad, self.param), grad.dtype), accumulate


class RouterMatrix(Matrix):
    """Takes the tokens of `row.share`. Its logits are float32 and batch-invariant."""

    def forward(self, x: Tensor, row: Row) -> Tensor:
        return matmul(x, self.transposed(x))

    def backward(self, grad: Tensor, row: Row) -> tuple[Tensor, Accumulate]:
        def accumulate(x: Tensor) -> None:
            self.arithmetic.add_outer(self.param, grad.float(), x.float(), row.share.chunks)

        return matmul(grad, self.param, dtype=self.param.dtype), accumulate


class ColumnMatrix(Matrix):
    """Column-parallel: a share of the tokens in, all tokens and a share of the columns out.

    `parts` counts the matrices that lie one after the other in it, such as a gate and an up
    projection. Exact mode cuts each of them into leaves.
    """

    def __init__(self, weight: Weight, arithmetic: Arithmetic, parts: int = 1) -> None:
        super().__init__(weight, arithmetic)
        self._parts = parts

    def forward(self, x: Tensor, row: Row) -> Tensor:
        return _as_dtype(gather_and_multiply(x, self.transposed(x), self.arithmetic)[1], x.dtype)

    def add_forward(self, out: Tensor, x: Tensor, row: Row) -> None:
        """These are the widest products, so where any order will do they get no temporary."""
        if self.arithmetic.exact_chunk or (x.is_cpu and x.dtype != torch.float32):
            super().add_forward(out, x, row)
            return
        x = self.arithmetic.gather_tokens(x)
        slabs = self.param.unflatten(0, (out.shape[1], -1))
        out.transpose(0, 1).baddbmm_(x.expand(len(slabs), -1, -1), slabs.mT)

    def backward(self, grad: Tensor, row: Row) -> tuple[Tensor, Accumulate]:
        arithmetic = self.arithmetic

        def accumulate(x: Tensor) -> None:
            # Gathering again spares keeping all ranks' tokens since the forward pass.
            arithmetic.add_outer(self.param, grad, arithmetic.gather_tokens(x), row.chunks or ())

        grad_x = multiply_and_scatter(grad, self.param, self._parts, arithmetic)
        return _as_dtype(grad_x, grad.dtype), accumulate

    def overlapped_backward(self, grad: Tensor, x: Tensor, row: Row) -> Tensor:
        """Both gradients, with each exchange beside the product that does not need it."""
        arithmetic = self.arithmetic
        tokens = arithmetic.start_gather(x)
        grad_x = arithmetic.start_scatter(arithmetic.product(grad, self.param, self._parts))
        arithmetic.add_outer(self.param, grad, tokens(), row.chunks or ())
        return _as_dtype(grad_x(), grad.dtype)


class RowMatrix(Matrix):
    """Row-parallel: all tokens and a share of the columns in, a share of the tokens out."""

    def forward(self, x: Tensor, row: Row) -> Tensor:
        return _as_dtype(multiply_and_scatter(x, self.transposed(x), 1, self.arithmetic), x.dtype)

    def backward(self, grad: Tensor, row: Row) -> tuple[Tensor, Accumulate]:
        arithmetic = self.arithmetic
        grad, grad_x = gather_and_multiply(grad, self.param, arithmetic)

        def accumulate(x: Tensor) -> None:
            arithmetic.add_outer(self.param, grad, x, row.chunks or ())

        return _as_dtype(grad_x, grad.dtype), accumulate


class ExpertMatrices(Matrix):
    """This rank's experts, each whole, in one grouped product."""

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        return self.arithmetic.grouped_product(x, self.transposed(x, groups.bounds), groups.bounds)

    def backward(self, grad: Tensor, groups: Groups) -> tuple[Tensor, Accumulate]:
        def accumulate(x: Tensor) -> None:
            self.arithmetic.add_groups(self.param, grad, x, groups.term_bounds)

        return self.arithmetic.grouped_product(grad, self.param, groups.bounds), accumulate


def _as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)
