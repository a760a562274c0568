"""The layers' sums in orders that belong to the model and the data, and never to the layout.

A *leaf* is one of the parts that the largest possible TP would cut a weight into: a sum over the
dimension that TP cuts adds its leaves in the fixed tree. A *chunk* is a run of rows that the data
alone decides: a weight's gradient is an `ExactSum` of one term for each. Every product is
batch-invariant: a row's bits do not depend on the other rows.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_detcollective import ExactSum, matmul, tree_sum
from rl_megatron._dist.ranks import Ranks
from rl_megatron._model import kernels
from rl_megatron._model.arithmetic import Arithmetic, Chunks, main_grad, owned_gradients
from rl_megatron._model.collectives import Pending, start_all_to_all
from rl_megatron._model.weights import Weight
from rl_ppo_fused import FixedOrder
from rl_ppo_fused._common.devices import keep_portable_kernels

#: Checkpoints record it. Raise it with any change of an exact run's bits, and say so in the
#: changelog. Version 1 depended on the processor.
ARITHMETIC_VERSION = 2


class ExactArithmetic(Arithmetic):
    def __init__(self, ranks: Ranks, leaves: int, chunk: int) -> None:
        super().__init__(ranks)
        keep_portable_kernels()
        self.exact_chunk = chunk
        self.leaves = leaves
        self._totals: dict[nn.Parameter, ExactSum] = {}
        self._sharded: set[nn.Parameter] = set()  # whose totals are kept only while they have terms

    def product(self, a: Tensor, b: Tensor, parts: int = 0) -> Tensor:
        leaves = self.leaves // self.ranks.tp.size() if parts else 1
        return matmul(a, b, leaves=leaves, parts=parts or 1, dtype=self.result_dtype(a, parts))

    def product_into(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        matmul(a, b, out=out, dtype=out.dtype)

    def head_order(self, weight: nn.Parameter, bounds: Sequence[int]) -> FixedOrder:
        def add(grad_logits: Tensor, hidden: Tensor, bounds: list[int]) -> None:
            self._total(weight).add_products(grad_logits.T, hidden, bounds)

        return FixedOrder(bounds, self.leaves, product=matmul, add_weight_product=add)

    def add_outer(self, param: nn.Parameter, left: Tensor, right: Tensor, chunks: Chunks) -> None:
        self._total(param).add_products(left.T, right, [0, *(chunk.stop for chunk in chunks)])

    def add_groups(self, param: nn.Parameter, left: Tensor, right: Tensor, bounds: Tensor) -> None:
        self._total(param).add_grouped_products(left.T, right, bounds)

    def add_rows(self, param: nn.Parameter, terms: Tensor) -> None:
        # One term a token, since sequence parallelism cuts chunks anywhere.
        self._total(param, is_matrix=False).add_stacked(terms)

    def add_lookups(self, param: nn.Parameter, rows: Tensor, terms: Tensor, chunks: Chunks) -> None:
        on_host = rows.cpu()
        for chunk in chunks:
            distinct = on_host[chunk].unique()
            distinct = distinct[(distinct >= 0) & (distinct < len(param))]
            # A product with ones and zeros adds up the chunk's repeats of a row, in their order.
            picks = distinct.to(rows.device, non_blocking=True)[:, None] == rows[chunk]
            self._total(param).add(matmul(picks.to(terms.dtype), terms[chunk]), rows=distinct)

    def start_scatter(self, partial: Tensor, overlap: bool = True) -> Pending:
        if partial.is_cpu:
            return super().start_scatter(partial, overlap)
        # NCCL would pick its own order, so it only moves the terms of the same tree.
        parts = start_all_to_all(partial, self.ranks.tp, overlap)
        return lambda: tree_sum(parts().chunk(self.ranks.tp.size()))

    def reduce(
        self,
        weight: Weight,
        group: dist.ProcessGroup,
        sizes: Sequence[int] | None = None,
        most_terms: int | None = None,
    ) -> None:
        total = self._total(weight.param, weight.is_matrix)
        if sizes is None:
            total.all_reduce(group, most_terms=most_terms)
            return
        total.reduce_scatter_(sizes, group, most_terms=most_terms, repeated=True)
        if weight.is_matrix:
            self._sharded.add(weight.param)
            # Megatron cuts its whole buffer, so a rank owns all or nothing of nearly every weight.
            if not sizes[group.rank()]:
                del self._totals[weight.param]

    def keep_owned(self, weight: Weight) -> None:
        # A reduce-scatter has seen to the other cases.
        if weight.owned.start == weight.owned.stop and weight.param in self._totals:
            self._totals[weight.param].zero_()

    def forget_gradients(self) -> None:
        self._totals.clear()

    def settle(self, weight: Weight) -> None:
        if (total := self._totals.get(weight.param)) is None:
            main_grad(weight.param).zero_()  # it may hold the stale counts of a dropped total
            return
        total.value(out=main_grad(weight.param))
        if weight.param in self._sharded:
            del self._totals[weight.param]
        if not weight.is_matrix:  # a matrix's sum is cleared with Megatron's buffer
            total.zero_()

    def gradient_norm(self, weights: Sequence[Weight]) -> float:
        """Each element's square is rounded to an integer, at a scale that the largest one sets."""
        pieces = [torch.zeros(1, device=self.ranks.device), *owned_gradients(weights, self.ranks)]
        ends = torch.stack([end for piece in pieces for end in piece.aminmax()]).abs()
        found = torch.stack([ends.nan_to_num(0, math.inf).max(), ends.isnan().any().float()])
        dist.all_reduce(found, dist.ReduceOp.MAX)
        largest, has_nan = found.tolist()
        if has_nan or math.isinf(largest):
            return math.nan if has_nan else math.inf
        # Every square then stays below 2**50, so a block of them fits an int64.
        exponent = 25 - math.frexp(largest)[1]
        blocks = torch.cat([kernels.squares(piece, exponent) for piece in pieces])
        # The blocks' sum might not fit, so their upper and lower halves are added apart.
        halves = torch.stack([(blocks >> 32).sum(), (blocks & 0xFFFF_FFFF).sum()])
        dist.all_reduce(halves)
        upper, lower = halves.tolist()
        return math.ldexp(math.sqrt((upper << 32) + lower), -exponent)

    def _total(self, param: nn.Parameter, is_matrix: bool = True) -> ExactSum:
        """A parameter's running gradient. A matrix keeps part of it in its `main_grad`."""
        if param not in self._totals:
            buffer = main_grad(param) if is_matrix else None
            self._totals[param] = ExactSum(
                param.shape, param.device, compact=is_matrix, buffer=buffer
            )
        return self._totals[param]
