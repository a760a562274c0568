"""Feed-forward blocks: MLPs with and without a gate, and a mixture of experts."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.activations import sigmoid
from rl_megatron._families.blocks.block import Block, declared
from rl_megatron._families.blocks.linear import Linear, Stack
from rl_megatron._families.blocks.routers import Router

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

    @classmethod
    def named(cls, prefix: str, width: int, hidden: int, activation: str) -> GatedMLP:
        """Of `gate_proj`, `up_proj` and `down_proj` after a prefix such as `"layers.0.mlp."`."""
        return cls(
            Linear(prefix + "gate_proj.weight", width, hidden, "column"),
            Linear(prefix + "up_proj.weight", width, hidden, "column"),
            Linear(prefix + "down_proj.weight", hidden, width, "row"),
            activation,
        )

    @classmethod
    def experts(cls, prefix: str, width: int, hidden: int, count: int, activation: str) -> GatedMLP:
        """Experts that files hold either one by one, or fused as `transformers` holds them."""

        def linear(own: str, fused: str, inputs: int, outputs: int) -> Linear:
            name = f"{prefix}{{expert}}.{own}.weight"
            return Linear(
                name, inputs, outputs, "expert", experts=count, loaded_name=prefix + fused
            )

        return cls(
            linear("gate_proj", "gate_up_proj", width, hidden),
            linear("up_proj", "gate_up_proj", width, hidden),
            linear("down_proj", "down_proj", hidden, width),
            activation,
        )

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.gated_linear(self.down, ops.linear(self.gate_up, x), self.activation)

    def tp_sizes(self) -> dict[str, int]:
        return {"feed-forward width": self.down.inputs} if self.down.sharding == "row" else {}

    def activations(self, tp: int) -> int:
        return self.gate_up.inputs + sum(self.gate_up.outputs)  # the rest is computed again


class MLP(Block):
    """`down(activation(up(x)))`, with "relu", "relu2" or an activation of `GatedMLP`'s."""

    returns_new_tensor = True

    def __init__(self, up: Linear, down: Linear, activation: str) -> None:
        if activation not in (*ACTIVATIONS, "relu", "relu2"):
            raise InputError(f"an MLP with {json.dumps(activation)} is not supported")
        self.up = up
        self.down = down
        self.activation = activation

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        import torch

        x = ops.linear(self.up, x)
        if self.activation in ACTIVATIONS:
            # The gate's kernel is batch-invariant, and torch's own activations are not.
            with_ones = torch.cat([x, torch.ones_like(x)], 1)
            return ops.gated_linear(self.down, with_ones, ACTIVATIONS[self.activation])
        x = x.relu()
        return ops.linear(self.down, x * x if self.activation == "relu2" else x)

    def tp_sizes(self) -> dict[str, int]:
        return {"feed-forward width": self.down.inputs} if self.down.sharding == "row" else {}

    def activations(self, tp: int) -> int:
        return self.up.inputs + 2 * self.down.inputs


class Mixture(Block):
    """A mixture of experts that drops no token.

    It gives `after(experts(before(x))) + sigmoid(shared_gate(x)) * shared(x)`. The router sees `x`.

    Args:
        experts: A block whose linear layers all have "expert" sharding. It gets the rows of all
            of this rank's experts at once.
        shared: An ordinary block, which every token goes through.
        shared_gate: A "replicated" layer with one output.
        before, after: Ordinary blocks, such as projections to and from a narrower width.
    """

    returns_new_tensor = True

    def __init__(
        self,
        router: Router,
        experts: Block,
        *,
        shared: Block | None = None,
        shared_gate: Linear | None = None,
        before: Block | None = None,
        after: Block | None = None,
    ) -> None:
        if any(linear.sharding != "expert" for linear in declared(experts, Linear)):
            raise InputError('every Linear of a Mixture\'s experts needs "expert" sharding')
        if shared_gate and (shared is None or shared_gate.outputs != [1]):
            raise InputError("a Mixture's shared_gate needs one output, and a shared block")
        self.router = router
        self.before = before
        self.experts = experts
        self.after = after
        self.shared = shared
        self.shared_gate = shared_gate

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        out = ops.mix(self, x, self.before.forward(x, ops)) if self.before else ops.mix(self, x)
        if self.after is not None:
            out = self.after.forward(out, ops)
        if self.shared is None:
            return out
        shared = self.shared.forward(x, ops)
        if self.shared_gate is not None:
            gates = ops.linear(self.shared_gate, x).float()
            shared = ops.scale_rows(shared, sigmoid(gates, ops))
        return out + shared

    def flops(self) -> int:
        return super().flops() + (self.router.top_k - 1) * self.experts.flops()

    def activations(self, tp: int) -> int:
        top_k = self.router.top_k
        outputs = top_k * self.router.inputs  # for the gradient of their weights
        return super().activations(tp) + (top_k - 1) * self.experts.activations(tp) + outputs
