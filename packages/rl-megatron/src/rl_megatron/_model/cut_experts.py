"""Experts that `etp` ranks share. Each has all of an expert's rows, and a share of their columns.

Every matrix is cut by its outputs, and gathers its input. Megatron cuts the second one by its
inputs instead, which splits a sum. This way each output is still one chain of multiply-adds, with
the bits of a whole expert.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rl_detcollective import grouped_matmul
from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.collectives import all_gather, all_to_all, reduce_scatter
from rl_megatron._model.matrices import Accumulate, ExpertMatrices, Groups
from rl_megatron._model.weights import Weight


class CutExperts(ExpertMatrices):
    """From a share of the input's columns to a share of the output's."""

    def __init__(self, weight: Weight, arithmetic: Arithmetic) -> None:
        super().__init__(weight, arithmetic)
        self._group = arithmetic.ranks.etp
        self._widths = [piece.rows.stop - piece.rows.start for piece in weight.pieces]

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        return super().forward(_gathered(x, self._group), groups)

    def backward(self, grad: Tensor, groups: Groups) -> tuple[Tensor, Accumulate]:
        group = self._group

        def accumulate(x: Tensor) -> None:
            self.arithmetic.add_groups(self.param, grad, _gathered(x, group), groups.term_bounds)

        if self.arithmetic.exact_chunk is None:
            partial = _in_shares(grouped_matmul(grad, self.param, groups.bounds), group)
            return reduce_scatter(partial.flatten(0, 1), group).to(grad.dtype), accumulate
        # This sum runs over the outputs. To keep it whole, the ranks trade parts of the weights
        # for now: each gets all outputs, for its own share of the inputs.
        received = all_to_all(_in_shares(self.param.detach(), group), group)
        by_inputs = _joined(received.mT, self._widths).mT
        whole = _gathered(grad, group, self._widths)
        return self.arithmetic.grouped_product(whole, by_inputs, groups.bounds), accumulate


class CutAdapterDown(ExpertMatrices):
    """LoRA's A, which is stored by its inputs. Every rank gets all of its narrow output."""

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        group = self.arithmetic.ranks.etp
        whole = _gathered(self.param.detach(), group)
        return self.arithmetic.grouped_product(_gathered(x, group), whole.mT, groups.bounds)


class CutAdapterUp(ExpertMatrices):
    """LoRA's B, from all of the narrow activations to a share of the output's columns."""

    def backward(self, grad: Tensor, groups: Groups) -> tuple[Tensor, Accumulate]:
        def accumulate(x: Tensor) -> None:
            self.arithmetic.add_groups(self.param, grad, x, groups.term_bounds)

        group = self.arithmetic.ranks.etp
        whole = _gathered(self.param.detach().mT, group).mT
        narrow = self.arithmetic.grouped_product(_gathered(grad, group), whole, groups.bounds)
        return narrow, accumulate


def _gathered(x: Tensor, group: dist.ProcessGroup, widths: Sequence[int] = ()) -> Tensor:
    """All ranks' shares of the last dimension, which may have stacked parts of these `widths`."""
    return _joined(all_gather(x[None], group), widths or x.shape[-1:])


def _joined(shares: Tensor, widths: Sequence[int]) -> Tensor:
    parts = shares.split(list(widths), -1)
    return torch.cat([share for part in parts for share in part], -1)


def _in_shares(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Each rank's share of the last dimension, along a new first one."""
    return torch.stack(x.chunk(group.size(), -1))
