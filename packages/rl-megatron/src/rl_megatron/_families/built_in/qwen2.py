"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from rl_megatron._families.family import Family

FAMILY = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    names={
        "query_bias": "model.layers.{layer}.self_attn.q_proj.bias",
        "key_bias": "model.layers.{layer}.self_attn.k_proj.bias",
        "value_bias": "model.layers.{layer}.self_attn.v_proj.bias",
    },
)
