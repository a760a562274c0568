"""GLM-4.5: DeepSeek-V3's experts, with ordinary attention in which half of each head rotates."""

from typing import Any

from rl_megatron._families.built_in import deepseek_v3, qwen3
from rl_megatron._families.family import Family


def _options(config: Any) -> dict[str, Any]:
    norms = () if config.use_qk_norm else ("query_norm", "key_norm")
    return {"partial_rotary": True, "without": ("attention_output_bias", *norms)}


FAMILY = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    names=qwen3.FAMILY.names,
    only=deepseek_v3.ROUTING,
    options=_options,
    feed_forward=deepseek_v3.mixture_after_dense_layers,
    carried_tensors=deepseek_v3.prediction_layers,
)
