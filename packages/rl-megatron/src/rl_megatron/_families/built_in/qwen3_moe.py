"""Qwen3-MoE: Qwen3 with experts in some or all of its layers."""

from typing import Any

from rl_megatron._families.built_in import mixtral, qwen3
from rl_megatron._families.family import Family
from rl_megatron._families.llama_like import LAYER


def _options(config: Any) -> dict[str, Any]:
    dense = (
        layer
        for layer in range(config.num_hidden_layers)
        if layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step
    )
    return {"dense_layers": tuple(dense), "normalize_top_k": config.norm_topk_prob}


FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    names={
        **qwen3.FAMILY.names,
        "experts": "num_experts",
        "top_k": "num_experts_per_tok",
        "expert_width": "moe_intermediate_size",
        "router": LAYER + "mlp.gate.weight",
        "expert_gate": LAYER + "mlp.experts.{expert}.gate_proj.weight",
        "expert_up": LAYER + "mlp.experts.{expert}.up_proj.weight",
        "expert_down": LAYER + "mlp.experts.{expert}.down_proj.weight",
    },
    options=_options,
    loaded_names=mixtral.FUSED_EXPERTS,
)
