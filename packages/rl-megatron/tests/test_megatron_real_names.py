"""The configs of published checkpoints, and the names and shapes of their tensors, all map.

No weights are read. `{0-2}` in a name stands for each number from the first to the last.
"""

import itertools
import json
import re

import pytest
from megatron_fixtures import make_config

from rl_megatron._families import find, model_files

YARN = {"type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}


def sizes(width, mlp, layers, heads, kv_heads, vocab, context):
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
    }


def under(prefix, tensors, suffix=".weight"):
    return {f"{prefix}{name}{suffix}": shape for name, shape in tensors.items()}


def mlp(width, hidden):
    return {"gate_proj": (hidden, width), "up_proj": (hidden, width), "down_proj": (width, hidden)}


def norms(width):
    return {"input_layernorm": (width,), "post_attention_layernorm": (width,)}


def ends(width, vocab):
    return {"model.embed_tokens": (vocab, width), "model.norm": (width,), "lm_head": (vocab, width)}


def like_deepseek(width, vocab, last, dense, dense_width, experts, expert_width, attention):
    """`last` is the layer for multi-token prediction."""
    every, sparse = f"model.layers.{{0-{last}}}.", f"model.layers.{{{dense}-{last}}}.mlp."
    prediction = {"eh_proj": (width, 2 * width), "enorm": (width,), "hnorm": (width,)}
    prediction |= {"embed_tokens": (vocab, width), "shared_head.head": (vocab, width)}
    return {
        **under("", ends(width, vocab)),
        **under(every, norms(width)),
        **under(every + "self_attn.", attention, ""),
        **under(f"model.layers.{{0-{dense - 1}}}.mlp.", mlp(width, dense_width)),
        **under(f"{sparse}experts.{{0-{experts - 1}}}.", mlp(width, expert_width)),
        **under(sparse + "shared_experts.", mlp(width, expert_width)),
        sparse + "gate.weight": (experts, width),
        sparse + "gate.e_score_correction_bias": (experts,),
        **under(f"model.layers.{last}.", prediction | {"shared_head.norm": (width,)}),
    }


def latent(width, query_rank, queries, keys_and_values, values):
    tensors = {"q_a_proj": (query_rank, width), "q_a_layernorm": (query_rank,)}
    tensors |= {"q_b_proj": (queries, query_rank), "kv_a_proj_with_mqa": (576, width)}
    tensors |= {"kv_a_layernorm": (512,), "kv_b_proj": (keys_and_values, 512)}
    return under("", tensors | {"o_proj": (width, values)})


def attention(width, queries, keys):
    return {
        "q_proj": (queries, width),
        "k_proj": (keys, width),
        "v_proj": (keys, width),
        "o_proj": (width, queries),
    }


def deepseek_v3_1():
    config = sizes(7168, 18432, 61, 128, 128, 129280, 163840) | {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "auto_map": {
            "AutoConfig": "configuration_deepseek.DeepseekV3Config",
            "AutoModel": "modeling_deepseek.DeepseekV3Model",
            "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
        },
        **{"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        **{"first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_routed_experts": 256},
        **{"n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5},
        **{"kv_lora_rank": 512, "q_lora_rank": 1536, "num_nextn_predict_layers": 1},
        **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        "rope_theta": 10000,
        "rope_scaling": YARN | {"factor": 40, "original_max_position_embeddings": 4096},
        "quantization_config": {
            **{"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"},
            **{"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        },
    }
    mixer = latent(7168, 1536, 24576, 32768, 16384)
    tensors = like_deepseek(7168, 129280, 61, 3, 18432, 256, 2048, mixer)
    for name, shape in list(tensors.items()):
        if "proj" in name and "eh_proj" not in name:
            tensors[f"{name}_scale_inv"] = tuple(-(-size // 128) for size in shape)
    return config, tensors


def glm_4_5_air():
    config = sizes(4096, 10944, 46, 96, 8, 151552, 131072) | {
        "model_type": "glm4_moe",
        "architectures": ["Glm4MoeForCausalLM"],
        **{"attention_bias": True, "head_dim": 128, "use_qk_norm": False},
        **{"first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 128},
        **{"n_group": 1, "topk_group": 1, "num_experts_per_tok": 8, "num_nextn_predict_layers": 1},
        **{"partial_rotary_factor": 0.5, "rope_theta": 1000000, "rope_scaling": None},
    }
    mixer = under("", attention(4096, 12288, 1024))
    mixer |= under("", {"q_proj": (12288,), "k_proj": (1024,), "v_proj": (1024,)}, ".bias")
    return config, like_deepseek(4096, 151552, 46, 1, 10944, 128, 1408, mixer)


def glm_4_7_flash():
    config = sizes(2048, 10240, 47, 20, 20, 154880, 202752) | {
        "model_type": "glm4_moe_lite",
        "architectures": ["Glm4MoeLiteForCausalLM"],
        **{"first_k_dense_replace": 1, "moe_intermediate_size": 1536, "n_routed_experts": 64},
        **{"n_group": 1, "topk_group": 1, "num_experts_per_tok": 4, "topk_method": "noaux_tc"},
        **{"kv_lora_rank": 512, "q_lora_rank": 768, "num_nextn_predict_layers": 1},
        **{"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256},
        **{"partial_rotary_factor": 1.0, "rope_theta": 1000000, "rope_scaling": None},
    }
    mixer = latent(2048, 768, 5120, 8960, 5120)
    return config, like_deepseek(2048, 154880, 47, 1, 10240, 64, 1536, mixer)


def gpt_oss_20b():
    config = sizes(2880, 2880, 24, 64, 8, 201088, 131072) | {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        **{"attention_bias": True, "head_dim": 64, "sliding_window": 128, "swiglu_limit": 7.0},
        **{"num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4},
        **{"initial_context_length": 4096, "router_aux_loss_coef": 0.9, "rope_theta": 150000},
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "rope_scaling": {
            **{"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
            **{"factor": 32.0, "original_max_position_embeddings": 4096},
        },
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    }
    layer = "model.layers.{0-23}."
    matrices = under("self_attn.", attention(2880, 4096, 512), "") | {"mlp.router": (32, 2880)}
    tensors = under("", ends(2880, 201088)) | under(layer, norms(2880) | matrices)
    tensors |= under(layer, {name: shape[:1] for name, shape in matrices.items()}, ".bias")
    tensors[layer + "self_attn.sinks"] = (64,)
    for name, outputs in (("gate_up_proj", 5760), ("down_proj", 2880)):
        parts = {
            "bias": (32, outputs),
            "scales": (32, outputs, 90),
            "blocks": (32, outputs, 90, 16),
        }
        tensors |= under(f"{layer}mlp.experts.{name}_", parts, "")
    return config, tensors


def gemma_4(text, layer_tensors, others):
    """Every sixth layer is global."""
    width, layers = text["hidden_size"], text["num_hidden_layers"]
    text |= {
        **{"model_type": "gemma4_text", "head_dim": 256, "global_head_dim": 512},
        **{"final_logit_softcapping": 30.0, "vocab_size_per_layer_input": 262144},
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * (layers // 6),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {
                **{"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
            },
        },
    }
    own = under("", {"embed_tokens": (262144, width), "norm": (width,)} | others)
    for at in range(layers):
        head_dim = 512 if at % 6 == 5 else 256
        layer = norms(width) | under("mlp.", mlp(width, text["intermediate_size"]), "")
        layer |= {f"{x}_feedforward_layernorm": (width,) for x in ("pre", "post")}
        layer |= {f"self_attn.{x}_norm": (head_dim,) for x in "qk"} | layer_tensors(head_dim)
        own |= under(f"layers.{at}.", layer) | {f"layers.{at}.layer_scalar": (1,)}
    config = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]}
    config |= {"text_config": text, "tie_word_embeddings": True}
    return config, under("model.language_model.", own, "") | {"model.vision_tower.std_scale": (8,)}


def gemma_4_e4b():
    def layer(head_dim):
        own = {"per_layer_input_gate": (256, 2560), "per_layer_projection": (2560, 256)}
        own |= {"post_per_layer_input_norm": (2560,)}
        return own | under("self_attn.", attention(2560, 8 * head_dim, 2 * head_dim), "")

    text = sizes(2560, 10240, 42, 8, 2, 262144, 131072)
    text |= {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 18, "sliding_window": 512}
    others = {"embed_tokens_per_layer": (262144, 10752), "per_layer_projection_norm": (256,)}
    return gemma_4(text, layer, others | {"per_layer_model_projection": (10752, 2560)})


def gemma_4_31b():
    def layer(head_dim):
        own = attention(5376, 32 * head_dim, 4096 if head_dim == 256 else 2048)
        if head_dim == 512:
            del own["v_proj"]
        return under("self_attn.", own, "")

    text = sizes(5376, 21504, 60, 32, 16, 262144, 262144) | {
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 4, "sliding_window": 1024},
        **{"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    }
    return gemma_4(text, layer, {})


def ministral_3_3b():
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1}
    text = sizes(3072, 9216, 26, 32, 8, 131072, 262144) | {
        **{"model_type": "ministral3", "head_dim": 128, "sliding_window": None},
        "rope_parameters": YARN | rope | {"original_max_position_embeddings": 16384},
        "tie_word_embeddings": True,
    }
    config = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
    layer = norms(3072) | under("mlp.", mlp(3072, 9216), "")
    layer |= under("self_attn.", attention(3072, 4096, 1024), "")
    own = {"embed_tokens": (131072, 3072), "norm": (3072,)} | under("layers.{0-25}.", layer, "")
    vision = {"vision_tower.ln_pre": (1024,), "multi_modal_projector.norm": (1024,)}
    return config | {"text_config": text}, under("language_model.model.", own) | under("", vision)


def spelt_out(tensors):
    for name, shape in tensors.items():
        pattern = r"\{(\d+)-(\d+)\}"
        ranges = [range(int(a), int(b) + 1) for a, b in re.findall(pattern, name)]
        for numbers in itertools.product(*ranges):
            yield re.sub(pattern, "{}", name).format(*numbers), shape


@pytest.mark.parametrize(
    ("checkpoint", "count", "carried", "formats", "layout"),
    [
        # The counts are those of the published files, where the table has all of their tensors.
        (deepseek_v3_1, 91_991, 788, {"fp8"}, {"tp": 8, "dp": 4, "ep": 32, "pp": 4}),
        (glm_4_5_air, None, 404, set(), {"tp": 8, "ep": 4, "etp": 2}),
        (glm_4_7_flash, 9_703, 212, set(), {"tp": 4, "ep": 4}),
        (gpt_oss_20b, 459, 0, {"mxfp4"}, {"tp": 8, "ep": 2, "etp": 4}),
        (gemma_4_e4b, 719 + 1, 3 * 18 + 1, set(), {"tp": 8}),  # of text, and one of the tower's
        (gemma_4_31b, None, 1, set(), {"tp": 8}),
        (ministral_3_3b, None, 2, set(), {"tp": 8}),
    ],
)
def test_every_tensor_has_its_place(
    tmp_path, monkeypatch, checkpoint, count, carried, formats, layout
):
    config, tensors = checkpoint()
    shapes = dict(spelt_out(tensors))
    assert count in (None, len(shapes))
    (tmp_path / "config.json").write_text(json.dumps(config))
    files = dict.fromkeys(shapes, tmp_path / "model.safetensors")
    monkeypatch.setattr(model_files, "_read_headers", lambda _: (files, shapes))
    spec = find.find_policy(make_config(tmp_path, layout, exact=True, lora={"rank": 8}))
    assert not spec.is_generic
    assert len(spec.carried) == carried
    assert set(spec.packed.values()) == formats
