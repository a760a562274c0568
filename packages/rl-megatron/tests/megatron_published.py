"""Tiny random folders in the form in which today's models are published."""

import json

import torch
import transformers
from megatron_fixtures import VOCAB
from safetensors.torch import load_file, save_file

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0}
YARN["original_max_position_embeddings"] = 32
ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 1.8,
    "n_group": 4,
    "topk_group": 2,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
}
GEMMA = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 7, "final_logit_softcapping": 4.0}
# Each has its `model_type`, its settings, and the `model_type` that it is nested in.
PUBLISHED = {
    "deepseek_v3": (
        "deepseek_v3",
        {
            **ROUTED,
            **LATENT,
            "q_lora_rank": 20,
            "v_head_dim": 6,
            "first_k_dense_replace": 1,
            "n_shared_experts": 2,
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        },
        None,
    ),
    "glm4_moe": (
        "glm4_moe",
        ROUTED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "n_group": 2},
        None,
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        {
            **ROUTED,
            **LATENT,
            "q_lora_rank": None,
            "v_head_dim": 20,
            "attention_bias": True,
            "rope_interleave": False,
            "norm_topk_prob": False,
        },
        None,
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 8,
            "intermediate_size": 64,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 9,
            "swiglu_limit": 1.0,
            "rope_parameters": YARN | {"truncate": False},
        },
        None,
    ),
    # As the two small ones, which reuse keys and have an embedding for each layer.
    "gemma4": (
        "gemma4_text",
        {
            **GEMMA,
            "num_hidden_layers": 5,
            "num_key_value_heads": 1,
            "layer_types": [
                f"{x}_attention" for x in ("sliding", "full", "sliding", "sliding", "full")
            ],
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 6,
            "vocab_size_per_layer_input": VOCAB,
        },
        "gemma4",
    ),
    # As the large ones, whose values come from the keys' projection.
    "gemma4_experts": (
        "gemma4_text",
        {
            **GEMMA,
            "layer_types": ["sliding_attention", "full_attention", "full_attention"],
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
        None,
    ),
    "ministral3": (
        "ministral3",
        {"head_dim": 8, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
        "mistral3",
    ),
    "gemma3": ("gemma3_text", GEMMA, "gemma3"),
}
MIXTURES = ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "gpt_oss", "gemma4_experts"]
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "image_size": 32,
    "patch_size": 8,
    "position_embedding_size": 16,
}
# Stored tensors that `transformers` drops when it loads a folder.
DROPPED = {
    "deepseek_v3": "model.layers.3.eh_proj.weight",
    "glm4_moe": "model.layers.3.mlp.experts.0.up_proj.weight",
    "glm4_moe_lite": "model.layers.3.shared_head.norm.weight",
    "gemma4": "model.language_model.layers.4.self_attn.k_proj.weight",
}


def make_published(folder, name):
    model_type, settings, outer = PUBLISHED[name]
    settings = json.loads(json.dumps(SHAPE | settings))  # configs change the tables they are given
    if outer is None:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        text = settings | {"model_type": model_type}
        config = transformers.AutoConfig.for_model(outer, text_config=text, vision_config={**TOWER})
        config.image_token_id = VOCAB  # random ids must not ask for an image
        config.tie_word_embeddings = name != "ministral3"
        model = transformers.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():  # the routers' biases must matter too
        is_gain = "norm" in key or "scal" in key
        tensor.copy_(0.15 * torch.randn(tensor.shape, generator=generator) + is_gain)
    model.save_pretrained(folder)
    if name in DROPPED:
        extra = {DROPPED[name]: torch.randn(4, 6, generator=generator).half()}
        save_tensors(folder, stored_tensors(folder) | extra)
    return folder


def stored_tensors(folder):
    return {
        k: x.clone() for path in folder.glob("*.safetensors") for k, x in load_file(path).items()
    }


def save_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load_model(folder, **options):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32, **options
    )
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return model


def scores_of(model, sample):
    ids = torch.tensor([sample.tokens])
    with torch.no_grad():
        log_probs = model(input_ids=ids[:, :-1]).logits[0].log_softmax(1)
    return log_probs.gather(1, ids[0, 1:, None])[len(log_probs) - sample.response_length :, 0]
