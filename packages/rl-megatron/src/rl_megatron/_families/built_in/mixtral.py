"""Mixtral: Mistral with experts."""

from rl_megatron._families.family import Family
from rl_megatron._families.llama_like import LAYER

FUSED_EXPERTS = {
    "router": LAYER + "mlp.gate.weight",
    "expert_gate": LAYER + "mlp.experts.gate_up_proj",
    "expert_up": LAYER + "mlp.experts.gate_up_proj",
    "expert_down": LAYER + "mlp.experts.down_proj",
}

FAMILY = Family(
    "mixtral",
    "MixtralForCausalLM",
    names={
        "experts": "num_local_experts",
        "top_k": "num_experts_per_tok",
        "expert_width": "intermediate_size",
        "router": LAYER + "block_sparse_moe.gate.weight",
        "expert_gate": LAYER + "block_sparse_moe.experts.{expert}.w1.weight",
        "expert_up": LAYER + "block_sparse_moe.experts.{expert}.w3.weight",
        "expert_down": LAYER + "block_sparse_moe.experts.{expert}.w2.weight",
    },
    only={"router_jitter_noise": (0,)},
    loaded_names=FUSED_EXPERTS,
)
