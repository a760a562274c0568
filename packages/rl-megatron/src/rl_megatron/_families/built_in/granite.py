"""Granite: Llama with scaled embeddings, attention, residuals and logits."""

from typing import Any

from rl_megatron._families.family import Family


def scales(config: Any) -> dict[str, float]:
    return {
        "embedding_scale": config.embedding_multiplier,
        "attention_scale": config.attention_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }


FAMILY = Family("granite", "GraniteForCausalLM", options=scales)
