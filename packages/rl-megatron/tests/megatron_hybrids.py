"""A tiny random model of each family that has recurrent layers."""

import torch
import transformers
from megatron_families import SCALES
from megatron_fixtures import VOCAB
from safetensors.torch import load_file, save_file

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
QWEN = SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 6,
}
QWEN_EXPERTS = QWEN | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 24,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
VISION |= {"out_hidden_size": 48, "num_position_embeddings": 16, "patch_size": 2}
NEMOTRON = SHAPE | {
    "head_dim": 8,
    "mamba_num_heads": 8,
    "mamba_head_dim": 5,
    "ssm_state_size": 12,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "moe_shared_expert_intermediate_size": 24,
}
GRANITE = (
    SHAPE
    | SCALES
    | {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "shared_intermediate_size": 24,
        "mamba_n_heads": 16,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "tie_word_embeddings": True,
    }
)
HYBRIDS = {
    "qwen3_5_text": ("qwen3_5_text", QWEN | {"linear_num_value_heads": 4}),
    "qwen3_5": (
        "qwen3_5",
        {"text_config": QWEN, "vision_config": VISION, "tie_word_embeddings": True},
    ),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_config": QWEN_EXPERTS, "vision_config": VISION}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN_EXPERTS | {"linear_conv_kernel_dim": 2}),
    "qwen3_next": ("qwen3_next", QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "nemotron_h": (
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "M-*M", "n_groups": 8, "use_bias": True, "mlp_bias": True},
    ),
    # Two groups, which are copied, and a narrower space for the experts.
    "nemotron_h_experts": (
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "ME*E", "n_groups": 2, "moe_latent_size": 16, "n_group": 2}
        | {"routed_scaling_factor": 2.5, "use_conv_bias": False},
    ),
    "granite4": (
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 0, "position_embedding_type": "nope"},
    ),
    "granite4_experts": (
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 4, "position_embedding_type": "rope"},
    ),
}
WITH_EXPERTS = [name for name in HYBRIDS if name.endswith(("moe", "moe_text", "next", "experts"))]


def make_hybrid(folder, name, **changes):
    kind, options = HYBRIDS[name]
    config = transformers.AutoConfig.for_model(kind, **options | changes)
    is_nested = "text_config" in options
    auto = (
        transformers.AutoModelForImageTextToText if is_nested else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        start = tensor if "norm" in key or key.endswith(".D") else 0  # some gains start at 0
        tensor.copy_(start + 0.15 * noise)
        if key.endswith("A_log"):  # from heads that remember a whole sample to ones that do not
            tensor += torch.linspace(-6, 0.5, len(tensor))
        if "conv1d" in key:
            tensor *= 3
    model.save_pretrained(folder)
    if kind != "granitemoehybrid":
        tensors = load_file(path := folder / "model.safetensors")
        tensors["mtp.fc.weight"] = torch.randn(3, 5, generator=generator).half()
        save_file(tensors, path, {"format": "pt"})
    return folder
