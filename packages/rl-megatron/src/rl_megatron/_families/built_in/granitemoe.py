"""GraniteMoE: Granite with experts, which its files hold stacked and fused."""

from rl_megatron._families.built_in.granite import scales
from rl_megatron._families.family import Family
from rl_megatron._families.llama_like import LAYER

_BLOCK = LAYER + "block_sparse_moe."

FAMILY = Family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    names={
        "experts": "num_local_experts",
        "top_k": "num_experts_per_tok",
        "expert_width": "intermediate_size",
        "router": _BLOCK + "router.layer.weight",
        "expert_gate": _BLOCK + "input_linear.weight",
        "expert_up": _BLOCK + "input_linear.weight",
        "expert_down": _BLOCK + "output_linear.weight",
    },
    options=scales,
    loaded_names={
        "router": _BLOCK + "router.weight",
        "expert_gate": _BLOCK + "experts.gate_up_proj",
        "expert_up": _BLOCK + "experts.gate_up_proj",
        "expert_down": _BLOCK + "experts.down_proj",
    },
)
