"""GLM-4.7-Flash: DeepSeek-V3, with a list that says which layers are dense."""

from typing import Any

from rl_megatron._families.blocks.feed_forward import Mixture
from rl_megatron._families.built_in import deepseek_v3
from rl_megatron._families.family import Family


def _feed_forward(config: Any, layer: int) -> Mixture | None:
    return deepseek_v3.mixture(config, layer) if config.mlp_layer_types[layer] == "sparse" else None


FAMILY = Family(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    mixer=deepseek_v3.latent_attention,
    feed_forward=_feed_forward,
    only={"partial_rotary_factor": (1,), **deepseek_v3.ROUTING},
    carried_tensors=deepseek_v3.prediction_layers,
)
