"""Qwen3: Llama with a norm on each query and key head."""

from rl_megatron._families.family import Family

FAMILY = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    names={
        "query_norm": "model.layers.{layer}.self_attn.q_norm.weight",
        "key_norm": "model.layers.{layer}.self_attn.k_norm.weight",
    },
)
