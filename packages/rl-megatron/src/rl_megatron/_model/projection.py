"""A linear layer: one or more stacked matrices, with their biases and LoRA adapters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.matrices import (
    Accumulate,
    ColumnMatrix,
    ExpertMatrices,
    Matrix,
    RouterMatrix,
    RowMatrix,
)
from rl_megatron._model.weights import Cut, WeightMaker

# How ranks share out an adapter's A and B, so that they fit around a matrix with this cut.
_ADAPTER_CUTS: dict[Cut, tuple[Cut, Cut]] = {
    "outputs": (None, "outputs"),
    "inputs": ("inputs", None),
    "experts": ("experts", "experts"),
}
_MATRICES = {None: Matrix, "outputs": ColumnMatrix, "inputs": RowMatrix, "experts": ExpertMatrices}


class _Adapter(NamedTuple):
    down: Matrix  # A
    ups: list[tuple[slice, Matrix]]  # each B, with its columns in every slab of the output


class Projection:
    """`parts` are our names of the stacked matrices. The output is `slabs` runs of columns, and
    each of those has its share of one part after the other.
    """

    def __init__(
        self,
        make: WeightMaker,
        math: Arithmetic,
        layer: int,
        parts: Sequence[str],
        cut: Cut,
        slabs: int = 1,
    ) -> None:
        spec, self._math, self._slabs = make.spec, math, slabs
        tensors = [spec.tensors[part, layer] for part in parts]
        weight = make.of_model(tensors, cut, slabs)
        self._matrix: Matrix = (RouterMatrix if cut is None else _MATRICES[cut])(weight, math)
        if cut == "outputs" and tuple(parts) == ("gate", "up"):
            self._matrix = ColumnMatrix(weight, math, parts=2)
        self._bias = None
        if (f"{parts[0]}_bias", layer) in spec.tensors:
            biases = [spec.tensors[f"{part}_bias", layer] for part in parts]
            self._bias = make.of_model(biases, cut if cut == "outputs" else None, slabs).param

        adapters: dict[str | None, _Adapter] = {}
        for tensor, piece in zip(tensors, weight.pieces, strict=True):
            if make.adapter is not None and tensor.module in make.adapter.modules:
                (a, b), (a_cut, b_cut) = make.adapter.factors(tensor), _ADAPTER_CUTS[cut]
                if tensor.module not in adapters:
                    down = _MATRICES[a_cut](make.added(a, a_cut), math)
                    adapters[tensor.module] = _Adapter(down, [])
                up = _MATRICES[b_cut](make.added(b, b_cut), math)
                adapters[tensor.module].ups.append((piece.rows, up))
        self._adapters = list(adapters.values())
        self._scale = make.adapter.scale if make.adapter else 0.0
        self.needs_input = weight.param.requires_grad or bool(adapters)

    def forward(self, x: Tensor, row: Any) -> tuple[Tensor, list[Tensor]]:
        """The output, and each adapter's narrow activations, which `backward` takes."""
        out, narrow = self._matrix.forward(x, row), []
        if self._bias is not None:
            out += self._bias
        for down, ups in self._adapters:
            narrow.append(down.forward(x, row).mul_(self._scale))
            for columns, up in ups:
                up.add_forward(self._in_slabs(out)[:, :, columns], narrow[-1], row)
        return out, narrow

    def backward(
        self, grad: Tensor, row: Any, narrow: Sequence[Tensor]
    ) -> tuple[Tensor, Accumulate]:
        grad_x, accumulate = self._matrix.backward(grad, row)
        waiting = [(self._matrix, accumulate)] if self._matrix.param.requires_grad else []
        if self._bias is not None and self._bias.requires_grad:
            self._math.add_rows(self._bias, grad)
        for (down, ups), activations in zip(self._adapters, narrow, strict=True):
            grads = []
            for columns, up in ups:
                part, accumulate = up.backward(self._in_slabs(grad)[:, :, columns].flatten(1), row)
                self._finish([(up, accumulate)], activations)
                grads.append(part)
            through, accumulate = down.backward(sum(grads[1:], grads[0]).mul_(self._scale), row)
            grad_x += through
            waiting.append((down, accumulate))
        return grad_x, lambda x: self._finish(waiting, x)

    def _finish(self, waiting: list[tuple[Matrix, Accumulate]], x: Tensor) -> None:
        for matrix, accumulate in waiting:
            accumulate(x)
            self._math.after_product(matrix.param)

    def _in_slabs(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self._slabs, -1))
