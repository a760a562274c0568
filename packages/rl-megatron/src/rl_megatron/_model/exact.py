"""The layers' sums in orders that belong to the model and the data, and never to the layout.

A *chunk* is a fixed run of one sample's positions, and a *leaf* is one of the parts that the
largest possible TP would cut a weight into. Every matrix product takes one chunk and one leaf, as
freshly allocated operands on one thread, so the library sees the same call at every layout. Leaves
are added in the fixed tree; the terms of a parameter's gradient go into an `ExactSum`.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_detcollective import DeterministicCollective, ExactSum, matmul
from rl_megatron._dist.ranks import Ranks
from rl_megatron._dist.threads import each_on_one_thread
from rl_megatron._model.arithmetic import Arithmetic, Chunks, Matrix, main_grad, product32
from rl_megatron._model.weights import Weight


def _operand(x: Tensor) -> Tensor:
    """A dense copy: BLAS picks its code path, and so its rounding, by strides and alignment."""
    return x.to(x.dtype if x.is_cuda else torch.float32, copy=True)


class ExactArithmetic(Arithmetic):
    def __init__(self, ranks: Ranks, leaves: int, chunk: int) -> None:
        super().__init__(ranks)
        self.exact_chunk = chunk
        self.leaves = leaves
        self._tp = DeterministicCollective(ranks.tp, ranks.device)
        self._totals: dict[nn.Parameter, ExactSum] = {}

    def total(self, matrix: Matrix) -> ExactSum:
        """The running gradient of a parameter, with its split dimension first."""
        if matrix.param not in self._totals:
            shape = matrix.split_first(matrix.param).shape
            self._totals[matrix.param] = ExactSum(shape, matrix.param.device)
        return self._totals[matrix.param]

    def product(self, a: Tensor, b: Tensor, parts: int = 0) -> Tensor:
        if not parts:
            return matmul(a, b)
        return matmul(a, b, leaves=self.leaves // self._tp.world_size, parts=parts)

    def add_product(self, matrix: Matrix, split: Tensor, whole: Tensor, chunks: Chunks) -> None:
        total, wholes = self.total(matrix), [_operand(whole[rows]) for rows in chunks]

        def accumulate(block: slice) -> None:
            for rows, chunk in zip(chunks, wholes, strict=True):
                total.add(product32(_operand(split[rows, block]).T, chunk), start=block.start)

        each_on_one_thread(accumulate, self._blocks(matrix), split.device)

    def add_rows(self, param: nn.Parameter, terms: Tensor) -> None:
        # One term a token, since sequence parallelism cuts chunks anywhere.
        self.total(Matrix(param)).add_stacked(terms)

    def add_lookups(self, param: nn.Parameter, rows: Tensor, terms: Tensor, chunks: Chunks) -> None:
        def merge_repeats(chunk: slice) -> tuple[Tensor, Tensor]:
            distinct = rows[chunk].unique()
            picks = (distinct[:, None] == rows[chunk]).to(terms.dtype)
            held = (distinct >= 0) & (distinct < len(param))
            return distinct[held], product32(_operand(picks), _operand(terms[chunk]))[held]

        for distinct, term in each_on_one_thread(merge_repeats, chunks, terms.device):
            self.total(Matrix(param)).add(term, rows=distinct)

    def row_sums(self, x: Tensor) -> Tensor:
        # By halving, with element-wise additions only: `sum` picks its order by the row count.
        while (width := x.shape[-1]) > 1:
            if width % 2:
                x = F.pad(x, (0, 1))
            left, right = x.chunk(2, -1)
            x = left + right
        return x

    def scatter_tokens(self, partial: Tensor) -> Tensor:
        return partial if self._tp.world_size == 1 else self._tp.reduce_scatter(partial)

    def finish_gradients(self, stages: Sequence[nn.Module], weights: Sequence[Weight]) -> None:
        # The tied embedding goes last, so that stages wait for each other only once they are done.
        for weight in sorted(weights, key=lambda weight: weight.is_tied_across_stages):
            matrix = Matrix(weight.param, weight.split_dim or 0)
            total, groups = self.total(matrix), [self.ranks.replicas]
            if weight.has_partial_gradient:
                groups.append(self.ranks.tp)
            if weight.is_tied_across_stages and self.ranks.embedding is not None:
                groups.append(self.ranks.embedding)
            for group in groups:
                if group.size() > 1:
                    total.all_reduce(group)
            total.value(out=matrix.split_first(main_grad(weight.param)))
            total.zero_()

    def gradient_norm(self, weights: Sequence[Weight]) -> float:
        total = ExactSum((), self.ranks.device)
        counted = [weight for weight in weights if weight.is_counted_here(self.ranks)]
        # Every replica has whole gradients here, so they take turns.
        for weight in counted[self.ranks.replicas.rank() :: self.ranks.replicas.size()]:
            grad = Matrix(weight.param, weight.split_dim or 0).split_first(main_grad(weight.param))
            for rows in grad.reshape(len(grad), -1).split(1024):
                total.add_stacked(self.row_sums(rows * rows).flatten())
        return math.sqrt(total.all_reduce().value().item())

    def _blocks(self, matrix: Matrix) -> list[slice]:
        """This rank's leaves along the split dimension, one stacked part after the other."""
        count = matrix.parts * self.leaves // self._tp.world_size
        size = matrix.param.shape[matrix.split_dim] // count
        return [slice(index * size, (index + 1) * size) for index in range(count)]
