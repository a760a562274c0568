"""Feed-forward blocks: the gated MLP, and a mixture of experts with its router."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.block import Block, declared
from rl_megatron._families.blocks.linear import Linear, Stack

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops

# From `transformers`' names of the activations to our kernels'.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


class GatedMLP(Block):
    """`down(activation(gate(x)) * up(x))`. The activation has its name in `transformers`."""

    returns_new_tensor = True

    def __init__(self, gate: Linear, up: Linear, down: Linear, activation: str = "silu") -> None:
        if activation not in ACTIVATIONS:
            raise InputError(f"a gated MLP with {json.dumps(activation)} is not supported")
        prefix = "expert_" if gate.sharding == "expert" else ""
        self.gate_up = Stack({f"{prefix}gate": gate, f"{prefix}up": up})
        self.down = down
        self.activation = ACTIVATIONS[activation]

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.gated_linear(self.down, ops.linear(self.gate_up, x), self.activation)

    def tp_sizes(self) -> dict[str, int]:
        return {"feed-forward width": self.down.inputs} if self.down.sharding == "row" else {}

    def activations(self, tp: int) -> int:
        return self.gate_up.inputs + sum(self.gate_up.outputs)  # the rest is computed again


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
        return logits.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]

    def weigh(self, logits: Tensor, chosen: Tensor, ops: Ops) -> Tensor:
        """The float32 weight of each chosen expert. The choice may be one that is replayed."""
        if self.normalize:
            return _softmax(logits.gather(1, chosen), ops)
        return _softmax(logits, ops).gather(1, chosen)

    def probabilities(self, logits: Tensor, ops: Ops) -> Tensor:
        """Of all experts: what the auxiliary loss evens out."""
        return _softmax(logits, ops)

    def activations(self, tp: int) -> int:
        return self.inputs + 2 * self.experts


def _softmax(logits: Tensor, ops: Ops) -> Tensor:
    """torch's is one kernel, but its bits follow the processor."""
    from rl_ppo_fused import portable  # it imports torch, which declaring a model does not need

    return portable.softmax(logits) if ops.is_exact else logits.softmax(1)


class Mixture(Block):
    """A mixture of experts that drops no token.

    Args:
        experts: A block whose linear layers all have "expert" sharding. It gets the rows of all
            of this rank's experts at once.
    """

    returns_new_tensor = True

    def __init__(self, router: Router, experts: Block) -> None:
        if any(linear.sharding != "expert" for linear in declared(experts, Linear)):
            raise InputError('every Linear of a Mixture\'s experts needs "expert" sharding')
        self.router = router
        self.experts = experts

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.mix(self, x)

    def flops(self) -> int:
        return self.router.flops() + self.router.top_k * self.experts.flops()

    def activations(self, tp: int) -> int:
        each = self.experts.activations(tp) + self.router.inputs  # and its output, for the weight
        return self.router.activations(tp) + self.router.top_k * each
