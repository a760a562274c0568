"""Qwen3.5: the gated delta rule in most layers, and gated attention in the others."""

from collections.abc import Mapping
from typing import Any

from rl_megatron._families.blocks.declarations import RecurrentState
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.model import Model
from rl_megatron._families.blocks.recurrent import GatedDeltaNet
from rl_megatron._families.built_in import qwen3
from rl_megatron._families.built_in.qwen3_vl import GridTower
from rl_megatron._families.family import Family, Nesting

# From each part of the input to its tensor and its number of rows.
Inputs = Mapping[str, tuple[str, int]]


def delta_net(config: Any, layer: int, inputs: Inputs) -> GatedDeltaNet | None:
    if config.layer_types[layer] != "linear_attention":
        return None
    prefix = f"model.layers.{layer}.linear_attn."
    state = RecurrentState(
        "delta",
        config.linear_num_value_heads,
        config.linear_num_key_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
    parts = {
        part: Linear(f"{prefix}{name}.weight", config.hidden_size, rows, "column")
        for part, (name, rows) in inputs.items()
    }
    return GatedDeltaNet(prefix, parts, state, config.rms_norm_eps)


def _mixer(config: Any, layer: int) -> GatedDeltaNet | None:
    heads = config.linear_num_value_heads
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = heads * config.linear_value_head_dim
    inputs = {
        "query": ("in_proj_qkv", keys),
        "key": ("in_proj_qkv", keys),
        "value": ("in_proj_qkv", values),
        "gate": ("in_proj_z", values),
        "strength": ("in_proj_b", heads),
        "step": ("in_proj_a", heads),
    }
    return delta_net(config, layer, inputs)


def _with_tower(config: Any, model: Model) -> Model:
    model.input.tower = GridTower(config, (11, 11, 10))
    return model


FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    names=qwen3.FAMILY.names,
    only={
        "hidden_act": ("silu", "swish"),  # the convolution has it too
        # `transformers` ignores these keys, but servers do not.
        "output_gate_type": ("silu", "swish"),
        "mrope_interleaved": (True,),
    },
    options=lambda _: {"norm_offset": 1.0, "gated_attention": True, "partial_rotary": True},
    mixer=_mixer,
    ignored_keys=("mrope_section",),  # only images have axes, and the tower reads it
    carried_tensors=("mtp.*",),
)

PUBLISHED = Family(
    "qwen3_5",
    "Qwen3_5ForConditionalGeneration",
    nesting=Nesting({"model.": "model.language_model."}, extend=_with_tower),
    carried_tensors=("mtp.*",),
)
