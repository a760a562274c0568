"""Granite 4: Mamba-2 in most layers, and an MLP that may have experts beside it."""

import math
from typing import Any

from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import Sharding
from rl_megatron._families.blocks.feed_forward import GatedMLP, Mixture
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.recurrent import Mamba2
from rl_megatron._families.blocks.routers import Router
from rl_megatron._families.built_in.granite import scales
from rl_megatron._families.family import Family


def _options(config: Any) -> dict[str, Any]:
    rotates = config.position_embedding_type == "rope"
    return scales(config) | {"unrotated_layers": () if rotates else range(config.num_hidden_layers)}


def _mixer(config: Any, layer: int) -> Block | None:
    if config.layer_types[layer] != "linear_attention":
        return None
    return Mamba2(
        f"model.layers.{layer}.mamba.",
        config.hidden_size,
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_dim=config.mamba_d_state,
        conv_size=config.mamba_d_conv,
        eps=config.rms_norm_eps,
        bias=config.mamba_proj_bias,
        conv_bias=config.mamba_conv_bias,
        step_limits=config.time_step_limit or (0.0, math.inf),
    )


def _feed_forward(config: Any, layer: int) -> Block:
    width = config.hidden_size
    count = config.num_local_experts

    def mlp(prefix: str, hidden: int, shardings: tuple[Sharding, Sharding], *loaded: str) -> Block:
        parts = ("input_linear", width, hidden), ("output_linear", hidden, width)
        inputs, output = (
            Linear(f"{prefix}{name}.weight", m, n, sharding, experts=count, loaded_name=other)
            for (name, m, n), sharding, other in zip(parts, shardings, loaded, strict=True)
        )
        return GatedMLP(inputs, inputs, output, config.hidden_act)

    prefix = f"model.layers.{layer}.shared_mlp."
    shared = mlp(prefix, config.shared_intermediate_size, ("column", "row"), "", "")
    if not count:
        return shared
    prefix = f"model.layers.{layer}.block_sparse_moe."
    router = Router(
        prefix + "router.layer.weight",
        width,
        count,
        config.num_experts_per_tok,
        loaded_name=prefix + "router.weight",
    )
    loaded = prefix + "experts.gate_up_proj", prefix + "experts.down_proj"
    experts = mlp(prefix, config.intermediate_size, ("expert", "expert"), *loaded)
    return Mixture(router, experts, shared=shared)


FAMILY = Family(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    only={"hidden_act": ("silu", "swish")},  # the convolution has it too
    options=_options,
    mixer=_mixer,
    feed_forward=_feed_forward,
    # The chunks change only the rounding, and `transformers` holds the expansion to the heads.
    # The others go unread in a model with no experts, or no Mamba-2 or attention layer.
    ignored_keys=(
        "mamba_chunk_size",
        "mamba_expand",
        "num_experts_per_tok",
        *("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"),
        *("mamba_proj_bias", "mamba_conv_bias", "time_step_limit"),
        *("rope_parameters", "rope_type", "rope_theta"),
    ),
)
