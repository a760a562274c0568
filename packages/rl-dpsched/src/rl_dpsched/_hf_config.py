"""A model's shape from the fields that Hugging Face configs use for it."""

import re
from collections.abc import Mapping
from typing import Any

from rl_dpsched._checks import whole_number

Config = Mapping[str, Any]

# These families alternate sliding and full layers; their older configs do not say so.
_FULL_ATTENTION_PERIOD = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}


def shape_from_hf_config(config: Any) -> dict[str, Any]:
    """The arguments of `CostModel` for a config."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise TypeError(
            "config must be a parsed config.json or a transformers config, "
            f"got {type(config).__name__}"
        )
    if isinstance(config.get("text_config"), Mapping):
        config = {**config, **config["text_config"]}
    layers = _required(config, "num_hidden_layers")
    whole_number("config's num_hidden_layers", layers, most=100_000)
    return {
        "hidden_size": _required(config, "hidden_size"),
        "num_layers": layers,
        "num_heads": _required(config, "num_attention_heads"),
        "ffn_hidden_size": _required(config, "intermediate_size", "moe_intermediate_size"),
        "vocab_size": _required(config, "vocab_size"),
        "num_query_groups": _optional(config, "num_key_value_heads") or None,
        "head_dim": _optional(config, "head_dim") or None,
        **_latent_attention(config),
        **_experts(config, layers),
        **_window(config, layers),
    }


def _optional(config: Config, *names: str) -> int:
    """The first of the fields that is set, or 0."""
    for name in names:
        value = config.get(name)
        if isinstance(value, float | str) and re.fullmatch(r"\d+(\.0)?", str(value)):
            value = int(float(value))
        if value is not None:
            return whole_number(f"config's {name}", value, least=0)
    return 0


def _required(config: Config, *names: str) -> int:
    if value := _optional(config, *names):
        return value
    raise ValueError(f"config has no {names[0]}; build a CostModel from the model's shape instead")


def _latent_attention(config: Config) -> dict[str, int]:
    kv_rank = _optional(config, "kv_lora_rank")
    if not kv_rank:
        return {}
    width = _required(config, "hidden_size")
    heads = _required(config, "num_attention_heads")
    plain, rotary = _required(config, "qk_nope_head_dim"), _optional(config, "qk_rope_head_dim")
    value = _required(config, "v_head_dim")
    q_rank = _optional(config, "q_lora_rank")
    q = heads * (plain + rotary)
    query_weights = q_rank * (width + q) if q_rank else width * q
    key_value_weights = width * (kv_rank + rotary) + kv_rank * heads * (plain + value)
    return {
        "head_dim": (plain + rotary + value) // 2,
        "attention_weights": query_weights + key_value_weights + heads * value * width,
    }


def _experts(config: Config, layers: int) -> dict[str, int]:
    if not _optional(config, "num_experts", "num_local_experts", "n_routed_experts"):
        return {}
    width = _required(config, "moe_intermediate_size", "intermediate_size")
    first = _optional(config, "first_k_dense_replace")
    period = _optional(config, "decoder_sparse_step") or 1
    dense = config.get("mlp_only_layers") or ()
    return {
        "moe_layers": sum(
            (layer + 1) % period == 0 and layer not in dense for layer in range(first, layers)
        ),
        "expert_ffn_hidden_size": width,
        "experts_per_token": _required(config, "num_experts_per_tok"),
        "shared_expert_ffn_hidden_size": _optional(config, "shared_expert_intermediate_size")
        or width * _optional(config, "n_shared_experts"),
    }


def _window(config: Config, layers: int) -> dict[str, int]:
    kinds = config.get("layer_types")
    if unknown := set(kinds or ()) - {"full_attention", "sliding_attention"}:
        raise ValueError(
            f"config's layer_types has {min(unknown)!r}, which CostModel does not describe; "
            "pass a function of the length as the cost instead"
        )
    if config.get("use_sliding_window") is False:
        return {}
    window = _optional(config, "sliding_window")
    if not window:
        return {}
    if kinds:
        sliding = list(kinds).count("sliding_attention")
    elif period := _optional(config, "sliding_window_pattern") or _FULL_ATTENTION_PERIOD.get(
        config.get("model_type", "")
    ):
        sliding = layers - layers // period
    else:
        sliding = max(0, layers - _optional(config, "max_window_layers"))
    return {"sliding_window": window, "sliding_layers": sliding}
