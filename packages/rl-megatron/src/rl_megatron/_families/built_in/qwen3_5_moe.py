"""Qwen3.5-MoE: Qwen3.5 with experts, and a shared one that has a gate."""

from dataclasses import replace
from typing import Any

from rl_megatron._families.blocks.feed_forward import GatedMLP, Mixture
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.routers import Router
from rl_megatron._families.built_in import qwen3_5


def mixture(config: Any, layer: int, normalize: bool = True) -> Mixture:
    prefix = f"model.layers.{layer}.mlp."
    width = config.hidden_size
    count = config.num_experts
    activation = config.hidden_act
    top_k = config.num_experts_per_tok
    shared_width = config.shared_expert_intermediate_size
    gate = Linear(prefix + "shared_expert_gate.weight", width, 1, "replicated", lora="on request")
    return Mixture(
        Router(prefix + "gate.weight", width, count, top_k, normalize=normalize),
        GatedMLP.experts(
            prefix + "experts.", width, config.moe_intermediate_size, count, activation
        ),
        shared=GatedMLP.named(prefix + "shared_expert.", width, shared_width, activation),
        shared_gate=gate,
    )


FAMILY = replace(
    qwen3_5.FAMILY,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    feed_forward=mixture,
)

PUBLISHED = replace(
    qwen3_5.PUBLISHED, model_type="qwen3_5_moe", architecture="Qwen3_5MoeForConditionalGeneration"
)
