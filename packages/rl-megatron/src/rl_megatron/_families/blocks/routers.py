"""Ways in which a mixture chooses a token's experts, and weighs them."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.activations import sigmoid, softmax
from rl_megatron._families.blocks.declarations import WeightSpec
from rl_megatron._families.blocks.linear import Linear

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops


class Router(Linear):
    """Chooses a token's experts by a softmax. For another way, override `choose` and `weigh`.

    Its output, the logits, is float32 and batch-invariant in every mode. A subclass may declare
    more weights, such as a bias that only the choice sees.

    Args:
        normalize: Whether the chosen experts' weights add up to 1.
    """

    def __init__(
        self,
        name: str,
        width: int,
        experts: int,
        top_k: int,
        *,
        normalize: bool = True,
        bias: str | None = None,
        loaded_name: str | None = None,
    ) -> None:
        super().__init__(name, width, experts, "replicated", bias=bias, loaded_name=loaded_name)
        if not 0 < top_k <= experts:
            raise InputError(f"{name}: a token cannot go to {top_k} of {experts} experts")
        self.weights = [dataclasses.replace(self.weights[0], lora="on request", is_bare=True)]
        self.experts = experts
        self.top_k = top_k
        self.normalize = normalize

    def choose(self, logits: Tensor, ops: Ops) -> Tensor:
        """Each token's `top_k` experts, in any order. A tie goes to the lower number."""
        return _largest(logits, self.top_k)

    def weigh(self, logits: Tensor, chosen: Tensor, ops: Ops) -> Tensor:
        """The float32 weight of each chosen expert. The choice may be one that is replayed."""
        if self.normalize:
            return softmax(logits.gather(1, chosen), ops)
        return softmax(logits, ops).gather(1, chosen)

    def probabilities(self, logits: Tensor, ops: Ops) -> Tensor:
        """Of all experts: what the auxiliary loss evens out."""
        return softmax(logits, ops)

    def activations(self, tp: int) -> int:
        return self.inputs + 2 * self.experts


class GroupedRouter(Router):
    """DeepSeek-V3's router, which scores each expert by a sigmoid of its own.

    Args:
        choice_bias: The stored name of a bias that the choice sees and the weights do not. It
            balanced the experts in pretraining, and is not trained here.
        groups, top_groups: A token chooses only within its best `top_groups` of that many runs of
            experts. A group's score is the sum of its best two.
        scale: Of the weights, once they are normalised.
    """

    def __init__(
        self,
        name: str,
        width: int,
        experts: int,
        top_k: int,
        *,
        choice_bias: str,
        groups: int = 1,
        top_groups: int = 1,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> None:
        super().__init__(name, width, experts, top_k, normalize=normalize)
        size = experts // max(groups, 1)
        if not 0 < top_groups <= groups or size * groups != experts or top_k > top_groups * size:
            raise InputError(
                f"{name}: a token cannot go to {top_k} of {experts} experts within {top_groups} "
                f"of {groups} equal groups"
            )
        # As in `transformers`. Some models store it so, and rounding it would change their routing.
        self.weights = [dataclasses.replace(self.weights[0], float32=True)]
        self.choice_bias = WeightSpec(choice_bias, (experts,), trained=False)
        # Not `groups`, which a `Linear` has for its rows.
        self.expert_groups = groups
        self.top_groups = top_groups
        self.scale = scale

    @classmethod
    def from_config(cls, config: Any, prefix: str) -> GroupedRouter:
        """With the keys and the tensor names that `transformers` has for all such routers."""
        return cls(
            prefix + "weight",
            config.hidden_size,
            config.num_local_experts,
            config.num_experts_per_tok,
            choice_bias=prefix + "e_score_correction_bias",
            groups=config.n_group,
            top_groups=config.topk_group,
            normalize=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
        )

    def choose(self, logits: Tensor, ops: Ops) -> Tensor:
        scores = sigmoid(logits, ops) + ops.constant(self.choice_bias)
        if self.top_groups < self.expert_groups:
            scores = scores.unflatten(1, (self.expert_groups, -1))
            # A decoding step replays a stable sort natively, and `topk` through Python.
            ranked = scores.sort(dim=2, descending=True, stable=True).values
            best = ranked[:, :, 0] + ranked[:, :, 1] if ranked.shape[2] > 1 else ranked[:, :, 0]
            hidden = best.new_full(best.shape, -math.inf)
            hidden.scatter_(1, _largest(best, self.top_groups).contiguous(), 0.0)
            scores = (scores + hidden[:, :, None]).flatten(1)
        return _largest(scores, self.top_k)

    def weigh(self, logits: Tensor, chosen: Tensor, ops: Ops) -> Tensor:
        scores = sigmoid(logits.gather(1, chosen), ops)
        return (_shares(scores, ops) if self.normalize else scores) * self.scale

    def probabilities(self, logits: Tensor, ops: Ops) -> Tensor:
        return _shares(sigmoid(logits, ops), ops)


def _shares(scores: Tensor, ops: Ops) -> Tensor:
    return scores / (ops.row_sum(scores) + 1e-20)  # every sigmoid of a row may round to 0


def _largest(scores: Tensor, count: int) -> Tensor:
    """`topk` would break ties differently on each device."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
