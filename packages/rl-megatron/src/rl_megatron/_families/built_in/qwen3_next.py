"""Qwen3-Next: Qwen3.5-MoE's forerunner, whose files have the delta rule's inputs by key head."""

from dataclasses import replace
from typing import Any

from rl_megatron._families.blocks.block import Block
from rl_megatron._families.built_in import qwen3_5, qwen3_5_moe


def _mixer(config: Any, layer: int) -> Block | None:
    heads = config.linear_num_value_heads
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = heads * config.linear_value_head_dim
    inputs = {"qkvz": ("in_proj_qkvz", 2 * keys + 2 * values), "ba": ("in_proj_ba", 2 * heads)}
    return qwen3_5.delta_net(config, layer, inputs)


def _feed_forward(config: Any, layer: int) -> Block | None:
    is_dense = layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step
    if is_dense or not config.num_experts:
        return None
    return qwen3_5_moe.mixture(config, layer, config.norm_topk_prob)


FAMILY = replace(
    qwen3_5.FAMILY,
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    mixer=_mixer,
    feed_forward=_feed_forward,
    # A model with no experts, or only dense layers, never has these read.
    ignored_keys=(
        "decoder_sparse_step",
        "num_experts",
        "num_experts_per_tok",
        "norm_topk_prob",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
    ),
)
