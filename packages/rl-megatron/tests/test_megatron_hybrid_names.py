"""Published hybrids' configs, and the names and shapes of their tensors, all map.

No weights are read. The vision tower has one small layer, and two tensors stand for multi-token
prediction.
"""

import json
import math

import pytest
from megatron_fixtures import make_config
from test_megatron_real_names import attention, mlp, norms, sizes, spelt_out, under

from rl_megatron._families import find, model_files

DELTA = {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
DELTA |= {"linear_conv_kernel_dim": 4, "full_attention_interval": 4, "head_dim": 256}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2}
MTP = {"mtp.fc.weight": (8, 16), "mtp.layers.0.self_attn.q_proj.weight": (8, 8)}


def qwen_tensors(config, inputs, feed_forward):
    """After `model.`, with full attention in every fourth layer."""
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    delta = inputs | {"conv1d": (4096 + 128 * heads, 1, 4), "norm": (128,)}
    delta = under("linear_attn.", delta | {"out_proj": (width, 128 * heads)})
    delta |= {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)}
    queries = 256 * config["num_attention_heads"]
    full = attention(width, queries, 256 * config["num_key_value_heads"])
    full |= {"q_proj": (2 * queries, width), "q_norm": (256,), "k_norm": (256,)}
    tensors = under("", {"embed_tokens": (config["vocab_size"], width), "norm": (width,)})
    for at in range(config["num_hidden_layers"]):
        mixer = under("self_attn.", full) if at % 4 == 3 else delta
        layer = mixer | under("", norms(width)) | under("mlp.", feed_forward, "")
        tensors |= under(f"layers.{at}.", layer, "")
    return tensors


def shared_and_router(width, hidden, experts):
    gates = {"gate": (experts, width), "shared_expert_gate": (1, width)}
    return under("", gates) | under("shared_expert.", mlp(width, hidden))


def tower_tensors(width):
    weights = {"attn.qkv": (24, 8), "attn.proj": (8, 8), "norm1": (8,), "norm2": (8,)}
    weights |= {"mlp.linear_fc1": (12, 8), "mlp.linear_fc2": (8, 12)}
    weights = under("blocks.0.", weights, "") | {"patch_embed.proj": (8, 3, 2, 16, 16)}
    weights |= {"merger.norm": (8,), "merger.linear_fc1": (32, 32)}
    weights |= {"merger.linear_fc2": (width, 32)}
    biases = {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    return under("", weights | {"pos_embed": (2304, 8)}) | biases


def qwen3_5(kind, architecture, text, feed_forward, tied):
    width, heads = text["hidden_size"], text["linear_num_value_heads"]
    rope = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    text |= DELTA | {
        **{"model_type": f"{kind}_text", "attn_output_gate": True, "mlp_only_layers": []},
        **{"mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32", "attention_bias": False},
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    config = {"model_type": kind, "architectures": [architecture], "text_config": text}
    inputs = {"in_proj_qkv": (4096 + 128 * heads, width), "in_proj_z": (128 * heads, width)}
    inputs |= {"in_proj_a": (heads, width), "in_proj_b": (heads, width)}
    tensors = under("model.language_model.", qwen_tensors(text, inputs, feed_forward), "")
    tensors |= {} if tied else {"lm_head.weight": (248320, width)}
    config["vision_config"] = VISION | {"out_hidden_size": width}
    others = MTP | under("model.visual.", tower_tensors(width), "")
    return config | {"tie_word_embeddings": tied}, tensors | others


def qwen3_5_0_8b():
    text = sizes(1024, 3584, 24, 8, 2, 248320, 262144) | {"linear_num_value_heads": 16}
    dense = under("", mlp(1024, 3584))
    return qwen3_5("qwen3_5", "Qwen3_5ForConditionalGeneration", text, dense, tied=True)


def qwen3_5_122b():
    text = sizes(3072, None, 48, 32, 2, 248320, 262144) | {
        **{"linear_num_value_heads": 64, "num_experts": 256, "num_experts_per_tok": 8},
        **{"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    }
    del text["intermediate_size"]
    experts = {"experts.gate_up_proj": (256, 2048, 3072), "experts.down_proj": (256, 3072, 1024)}
    experts |= shared_and_router(3072, 1024, 256)
    return qwen3_5("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", text, experts, tied=False)


def qwen3_next_80b():
    config = sizes(2048, 5120, 48, 16, 2, 151936, 262144) | DELTA
    config |= {
        **{"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]},
        **{"linear_num_value_heads": 32, "num_experts": 512, "num_experts_per_tok": 10},
        **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        **{"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True},
        **{"partial_rotary_factor": 0.25, "rope_scaling": None, "rope_theta": 10000000},
        "use_sliding_window": False,
    }
    inputs = {"in_proj_qkvz": (12288, 2048), "in_proj_ba": (64, 2048)}
    experts = under("experts.{0-511}.", mlp(2048, 512)) | shared_and_router(2048, 512, 512)
    tensors = under("model.", qwen_tensors(config, inputs, experts), "")
    return config, tensors | {"lm_head.weight": (151936, 2048)} | MTP


def mamba(width, inner, heads, shared):
    channels = inner + 2 * shared
    tensors = {"in_proj": (inner + channels + heads, width), "out_proj": (width, inner)}
    tensors = under("", tensors | {"conv1d": (channels, 1, 4), "norm": (inner,)})
    return (
        tensors | {"conv1d.bias": (channels,)} | dict.fromkeys(["A_log", "D", "dt_bias"], (heads,))
    )


def nemotron_3_nano():
    pattern = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    code = "modeling_nemotron_h.NemotronHForCausalLM"
    config = sizes(2688, 1856, 52, 32, 2, 131072, 262144) | {
        **{"model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"]},
        "auto_map": {
            "AutoConfig": "configuration_nemotron_h.NemotronHConfig",
            **{"AutoModel": code, "AutoModelForCausalLM": code},
        },
        **{"hybrid_override_pattern": pattern, "head_dim": 128, "expand": 2, "chunk_size": 128},
        **{"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128},
        **{"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5},
        **{"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
        **{"norm_eps": 1e-5, "partial_rotary_factor": 1.0, "rope_theta": 10000},
        **{"residual_in_fp32": False, "sliding_window": None, "use_mamba_kernels": True},
    }
    experts = {"gate.weight": (128, 2688), "gate.e_score_correction_bias": (128,)}
    for prefix, hidden in (("experts.{0-127}.", 1856), ("shared_experts.", 3712)):
        experts |= under(prefix, {"up_proj": (hidden, 2688), "down_proj": (2688, hidden)})
    mixers = {"M": mamba(2688, 4096, 64, 1024), "*": under("", attention(2688, 4096, 256))}
    tensors = {"backbone.embeddings": (131072, 2688), "backbone.norm_f": (2688,)}
    tensors = under(
        "", tensors | {"lm_head": (131072, 2688), "backbone.layers.{0-51}.norm": (2688,)}
    )
    for at, kind in enumerate(pattern):
        tensors |= under(f"backbone.layers.{at}.mixer.", mixers.get(kind, experts), "")
    return config, tensors


def granite_4_h_350m():
    kinds = ["attention" if at in (10, 13, 17, 27) else "mamba" for at in range(32)]
    config = sizes(768, 2048, 32, 12, 4, 100352, 32768) | {
        **{"model_type": "granitemoehybrid", "architectures": ["GraniteMoeHybridForCausalLM"]},
        **{"layer_types": kinds, "position_embedding_type": "nope", "rope_theta": 10000},
        **{"mamba_n_heads": 48, "mamba_d_head": 32, "mamba_d_state": 128, "mamba_n_groups": 1},
        **{"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 2048},
        **{"embedding_multiplier": 12, "attention_multiplier": 0.015625, "logits_scaling": 3},
        **{"residual_multiplier": 0.246, "tie_word_embeddings": True},
    }
    every = {"shared_mlp.input_linear": (4096, 768), "shared_mlp.output_linear": (768, 2048)}
    tensors = under("model.", {"embed_tokens": (100352, 768), "norm": (768,)})
    tensors |= under("model.layers.{0-31}.", every | norms(768))
    mixers = {
        "mamba": under("mamba.", mamba(768, 1536, 48, 128), ""),
        "attention": under("self_attn.", attention(768, 768, 256)),
    }
    for at, kind in enumerate(kinds):
        tensors |= under(f"model.layers.{at}.", mixers[kind], "")
    return config, tensors


@pytest.mark.parametrize(
    ("checkpoint", "carried", "layout"),
    [
        (qwen3_5_0_8b, 23, {"tp": 8, "cp": 4}),
        (qwen3_5_122b, 23, {"tp": 8, "pp": 4, "ep": 8}),
        (qwen3_next_80b, 2, {"tp": 4, "dp": 4, "ep": 16}),
        (nemotron_3_nano, 0, {"tp": 8, "ep": 8}),
        (granite_4_h_350m, 0, {"tp": 4}),
    ],
)
def test_every_tensor_has_its_place(tmp_path, monkeypatch, checkpoint, carried, layout):
    config, tensors = checkpoint()
    shapes = dict(spelt_out(tensors))
    (tmp_path / "config.json").write_text(json.dumps(config))
    files = dict.fromkeys(shapes, tmp_path / "model.safetensors")
    monkeypatch.setattr(model_files, "_read_headers", lambda _: (files, shapes))
    spec = find.find_policy(make_config(tmp_path, layout, exact=True, lora={"rank": 8}))
    assert not spec.is_generic
    assert len(spec.carried) == carried
    if checkpoint is nemotron_3_nano:  # the published counts, where router biases are no parameters
        weights = [weight for weight in spec.tensors if weight.trained]
        assert len(spec.stored_shapes()) == 6243
        assert sum(math.prod(weight.shape) for weight in weights) == 31_577_937_344
