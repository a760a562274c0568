"""Gemma 3, for text: a norm on both sides of each block, GELU, and mostly sliding windows."""

import dataclasses
import math
from typing import Any

from rl_megatron._families.blocks.model import Model
from rl_megatron._families.built_in import ministral3, qwen3
from rl_megatron._families.family import Family
from rl_megatron._families.llama_like import LAYER

FAMILY = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    names={
        **qwen3.FAMILY.names,
        "activation": "hidden_activation",
        "after_attention_norm": LAYER + "post_attention_layernorm.weight",
        "mlp_norm": LAYER + "pre_feedforward_layernorm.weight",
        "after_mlp_norm": LAYER + "post_feedforward_layernorm.weight",
    },
    only={"attn_logit_softcapping": (), "use_bidirectional_attention": (False,)},
    options=lambda config: {
        "embedding_scale": math.sqrt(config.hidden_size),
        "attention_scale": 1 / math.sqrt(config.query_pre_attn_scalar),
        "logit_cap": config.final_logit_softcapping,
        "norm_offset": 1.0,
    },
)


def _without_cap(config: Any, model: Model) -> Model:
    """`transformers`' outer model has an output layer of its own, which never caps the logits."""
    model.head.logit_cap = None
    return model


PUBLISHED = Family(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    nesting=dataclasses.replace(ministral3.LLAVA, extend=_without_cap),
    carried_tensors=ministral3.LLAVA_VISION,
)
