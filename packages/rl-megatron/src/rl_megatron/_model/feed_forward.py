"""A layer's feed-forward block: one gated MLP, or a mixture of them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.dispatch import Dispatch
from rl_megatron._model.functions import GateAndProject, Project, apply
from rl_megatron._model.projection import Projection
from rl_megatron._model.row import Row
from rl_megatron._model.weights import WeightMaker


class GatedMLP:
    def __init__(self, make: WeightMaker, math: Arithmetic, layer: int) -> None:
        self._activation = make.spec.activation
        if layer in make.spec.expert_layers:
            self._inward = Projection(make, math, layer, ("expert_gate", "expert_up"), "experts")
            self._outward = Projection(make, math, layer, ("expert_down",), "experts")
        else:
            self._inward = Projection(make, math, layer, ("gate", "up"), "outputs")
            self._outward = Projection(make, math, layer, ("down",), "inputs")

    def __call__(self, x: Tensor, row: Any) -> Tensor:
        wide = apply(Project, x, self._inward, row)
        return apply(GateAndProject, wide, self._outward, row, self._activation)


class Mixture:
    """Every token goes to its `top_k` experts, however many others do."""

    def __init__(self, make: WeightMaker, math: Arithmetic, layer: int) -> None:
        self._spec, self._index = make.spec, make.spec.expert_layers.index(layer)
        self._router = Projection(make, math, layer, ("router",), None)
        self._experts = GatedMLP(make, math, layer)

    def __call__(self, x: Tensor, row: Row) -> Tensor:
        x = row.share.take(x)
        logits = apply(Project, x, self._router, row)
        chosen = self._choose(logits.detach(), row)
        if self._spec.options.normalize_top_k:
            weights = logits.gather(1, chosen).softmax(1)
        else:
            weights = logits.softmax(1).gather(1, chosen)
        if row.uses is not None:
            uses = row.uses[row.share.rows, None]
            load = chosen.new_zeros(self._spec.experts)
            row.loads[self._index] = load.index_add_(
                0, chosen.flatten(), uses.expand_as(chosen).flatten()
            )
            if row.pull is not None:
                weights = apply(_Pulled, weights, logits.softmax(1), uses * row.pull[self._index])
        dispatch = Dispatch(chosen, self._spec.experts, row)
        outputs = self._experts(dispatch.send(x), dispatch.groups)
        return row.share.give_back(dispatch.combine(outputs, weights))

    def _choose(self, logits: Tensor, row: Row) -> Tensor:
        """Each token's experts, in rising order. A tie goes to the lower number."""
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : self._spec.top_k]
        if row.routed is not None:
            replayed = row.routed[row.share.rows, self._index].long()
            chosen = torch.where(replayed < 0, chosen, replayed)
        return chosen.sort(1).values


class _Pulled(Function):
    """Passes `x` on, and gives `other` a gradient that is known in advance."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.gradient, None
