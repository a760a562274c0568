"""gpt-oss: sinks, a window in every other layer, and experts with biases and a clamped gate."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.feed_forward import Mixture
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.routers import Router
from rl_megatron._families.family import Family
from rl_megatron._families.llama_like import LAYER

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops


class _Experts(Block):
    """`down(gate * sigmoid(alpha * gate) * (up + 1))`. Gate and up alternate by column."""

    def __init__(self, config: Any, prefix: str) -> None:
        def linear(name: str, inputs: int, outputs: int) -> Linear:
            return Linear(
                prefix + name,
                inputs,
                outputs,
                "expert",
                bias=f"{prefix}{name}_bias",
                experts=config.num_local_experts,
                is_transposed=True,
            )

        self.gate_up = linear("gate_up_proj", config.hidden_size, 2 * config.intermediate_size)
        self.down = linear("down_proj", config.intermediate_size, config.hidden_size)
        self.alpha = config.swiglu_alpha
        self.limit = config.swiglu_limit

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        import torch

        gate, up = ops.linear(self.gate_up, x).unflatten(1, (-1, 2)).unbind(2)
        # That is `silu(alpha * gate) * (up + 1) / alpha`, for which there is a kernel.
        gate = gate.clamp(max=self.limit) * self.alpha
        up = (up.clamp(-self.limit, self.limit) + 1) * (1 / self.alpha)
        return ops.gated_linear(self.down, torch.cat([gate, up], 1), "silu")

    def activations(self, tp: int) -> int:
        return self.gate_up.inputs + 2 * self.gate_up.outputs[0]


def _mixture(config: Any, layer: int) -> Mixture:
    prefix = f"model.layers.{layer}.mlp."
    sizes = config.hidden_size, config.num_local_experts, config.num_experts_per_tok
    router = Router(prefix + "router.weight", *sizes, bias=prefix + "router.bias")
    return Mixture(router, _Experts(config, prefix + "experts."))


FAMILY = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    names={"sinks": LAYER + "self_attn.sinks"},
    feed_forward=_mixture,
)
