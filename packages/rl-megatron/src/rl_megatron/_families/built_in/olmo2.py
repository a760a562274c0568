"""OLMo 2: the norms come after each block, and one covers all query heads, or all key heads."""

from rl_megatron._families.built_in import qwen3
from rl_megatron._families.family import Family
from rl_megatron._families.llama_like import LAYER

FAMILY = Family(
    "olmo2",
    "Olmo2ForCausalLM",
    names={
        **qwen3.FAMILY.names,
        "attention_norm": None,
        "after_attention_norm": LAYER + "post_attention_layernorm.weight",
        "mlp_norm": None,
        "after_mlp_norm": LAYER + "post_feedforward_layernorm.weight",
    },
    options=lambda _: {"norm_all_heads": True},
)
