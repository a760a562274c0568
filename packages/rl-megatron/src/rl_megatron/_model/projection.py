"""This rank's part of a `Linear`: one or more stacked matrices, their biases and LoRA adapters."""

from collections.abc import Sequence
from math import lcm
from typing import Any, NamedTuple

from torch import Tensor

from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.routers import Router
from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.cut_experts import CutAdapterDown, CutAdapterUp, CutExperts
from rl_megatron._model.matrices import (
    Accumulate,
    ColumnMatrix,
    ExpertMatrices,
    Groups,
    Matrix,
    RouterMatrix,
    RowMatrix,
)
from rl_megatron._model.weights import Weight, WeightMaker


class _Adapter(NamedTuple):
    down: Matrix  # A
    ups: list[tuple[slice, Matrix]]  # each B, with its columns in every slab of the output
    scale: float


class Projection:
    """Applies a `Linear`, and takes its gradients.

    Attributes:
        slabs: The output is this many runs of columns, each with its share of every part.
        widths: Each part's columns in a slab.
        overlaps: Whether `backward` can hide TP's exchanges behind its products.
    """

    def __init__(self, linear: Linear, make: WeightMaker, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self.slabs = 1
        parts = len(linear.weights)
        if linear.groups is not None and linear.sharding == "column":
            # Each leaf's rows lie together, so that they are the same leaves at every TP size.
            tp = arithmetic.ranks.tp.size()
            leaves = tp if arithmetic.exact_chunk is None else make.spec.leaves
            self.slabs = lcm(linear.groups, leaves) // tp
            parts = 1

        def matrix(weight: Weight, parts: int = 1, cut: type[Matrix] = ExpertMatrices) -> Matrix:
            """`cut` is the kind for experts that `etp` cuts."""
            if weight.sharding == "expert" and arithmetic.ranks.etp.size() > 1:
                return cut(weight, arithmetic)
            if weight.sharding == "column":
                return ColumnMatrix(weight, arithmetic, parts)
            whole = RouterMatrix if isinstance(linear, Router) else Matrix
            kinds = {"replicated": whole, "row": RowMatrix, "expert": ExpertMatrices}
            return kinds[weight.sharding](weight, arithmetic)

        weight = make.of_blocks(linear.weights, self.slabs)
        self.widths = [piece.rows.stop - piece.rows.start for piece in weight.pieces]
        self._weight = weight
        self._matrix = matrix(weight, parts, CutExperts)
        bias = make.of_blocks(linear.biases, self.slabs) if linear.biases else None
        # Each expert's bias is a matrix of one column, which multiplies a column of ones.
        self._expert_biases = matrix(bias) if bias and bias.is_matrix else None
        self._bias = bias.param if bias and not bias.is_matrix else None

        adapters: dict[str | None, _Adapter] = {}
        for piece in weight.pieces:
            module = piece.tensor.module
            if make.adapter is not None and module in make.adapter.modules:
                a, b = make.adapter.factors(piece.tensor)
                if module not in adapters:  # the parts of a fused module share their A
                    scale = make.adapter.modules[module].scale
                    down = matrix(make.added(a, etp_dim=2), cut=CutAdapterDown)
                    adapters[module] = _Adapter(down, [], scale)
                adapters[module].ups.append((piece.rows, matrix(make.added(b), cut=CutAdapterUp)))
        self._adapters = list(adapters.values())
        self.needs_input = weight.param.requires_grad or bool(adapters)
        # On a CPU the exchanges would only take cores from the products.
        is_split = arithmetic.ranks.tp.size() > 1 and weight.sharding == "column"
        self.overlaps = is_split and weight.param.requires_grad and weight.param.is_cuda

    def forward(self, x: Tensor, row: Any) -> tuple[Tensor, list[Tensor]]:
        """The output, and each adapter's narrow activations, which `backward` takes."""
        out = self._matrix.forward(x, row)
        if self._bias is not None:
            out += self._bias
        if self._expert_biases is not None:
            out += self._expert_biases.forward(x.new_ones(len(x), 1), row)
        narrow = []
        for down, ups, scale in self._adapters:
            narrow.append(down.forward(x, row).mul_(scale))
            for columns, up in ups:
                up.add_forward(self._in_slabs(out)[:, :, columns], narrow[-1], row)
        return out, narrow

    def backward(
        self, grad: Tensor, row: Any, narrow: Sequence[Tensor], x: Tensor | None = None
    ) -> tuple[Tensor, Accumulate]:
        """The input's gradient, and a function that takes the input and adds the weights'.

        If `overlaps`, pass the input here too.
        """
        self._unpack(row)
        waiting: list[tuple[Matrix, Accumulate]] = []
        if x is not None and isinstance(self._matrix, ColumnMatrix):
            grad_x = self._matrix.overlapped_backward(grad, x, row)
            self._arithmetic.after_product(self._matrix.param)
        else:
            grad_x, accumulate = self._matrix.backward(grad, row)
            waiting += [(self._matrix, accumulate)] if self._matrix.param.requires_grad else []
        if self._bias is not None and self._bias.requires_grad:
            self._arithmetic.add_rows(self._bias, grad)
        if (biases := self._expert_biases) is not None and biases.param.requires_grad:
            self._finish([(biases, biases.backward(grad, row)[1])], grad.new_ones(len(grad), 1))
        for (down, ups, scale), activations in zip(self._adapters, narrow, strict=True):
            grads = []
            for columns, up in ups:
                part, accumulate = up.backward(self._in_slabs(grad)[:, :, columns].flatten(1), row)
                self._finish([(up, accumulate)], activations)
                grads.append(part)
            through, accumulate = down.backward(sum(grads[1:], grads[0]).mul_(scale), row)
            grad_x += through
            waiting.append((down, accumulate))
        return grad_x, lambda x: self._finish(waiting, x)

    def _unpack(self, row: Any) -> None:
        if (packed := self._weight.packed) is not None:
            packed.unpack(self._weight.param, row.bounds if isinstance(row, Groups) else None)

    def _finish(self, waiting: list[tuple[Matrix, Accumulate]], x: Tensor) -> None:
        for matrix, accumulate in waiting:
            accumulate(x)
            self._arithmetic.after_product(matrix.param)

    def _in_slabs(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.slabs, -1))
