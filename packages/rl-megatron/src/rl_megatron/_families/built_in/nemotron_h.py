"""Nemotron-H: each layer is one of Mamba-2, attention without rotation, an MLP or experts."""

from typing import Any

from rl_megatron._families.blocks.attention import Attention
from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import KVPages, Sharding
from rl_megatron._families.blocks.feed_forward import MLP, Mixture
from rl_megatron._families.blocks.layers import Residual, RMSNorm
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.model import Head, Input, Model
from rl_megatron._families.blocks.recurrent import Mamba2
from rl_megatron._families.blocks.routers import GroupedRouter
from rl_megatron._families.family import Family

# Its folders point to a copy of the code that `transformers` now has built in, in one of two ways.
_OWN_CODE = {
    "AutoConfig": "configuration_nemotron_h.NemotronHConfig",
    "AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM",
}
_AUTO_MAPS = _OWN_CODE, _OWN_CODE | {"AutoModel": _OWN_CODE["AutoModelForCausalLM"]}


def _linear(module: str, inputs: int, outputs: int, sharding: Sharding, bias: bool) -> Linear:
    bias_name = f"{module}.bias" if bias else None
    return Linear(f"{module}.weight", inputs, outputs, sharding, bias=bias_name)


def _mamba(config: Any, prefix: str) -> Block:
    return Mamba2(
        prefix,
        config.hidden_size,
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_dim=config.ssm_state_size,
        conv_size=config.conv_kernel,
        eps=config.layer_norm_epsilon,
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
        step_limits=config.time_step_limit,
    )


def _attention(config: Any, prefix: str) -> Block:
    width = config.hidden_size
    pages = KVPages(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    queries = pages.heads * pages.head_dim
    keys = pages.kv_heads * pages.head_dim
    return Attention(
        Linear(prefix + "q_proj.weight", width, queries, "column"),
        Linear(prefix + "k_proj.weight", width, keys, "column"),
        Linear(prefix + "v_proj.weight", width, keys, "column"),
        Linear(prefix + "o_proj.weight", queries, width, "row"),
        pages,
    )


def _mlp(config: Any, prefix: str, hidden: int | None = None) -> Block:
    width = config.hidden_size
    hidden = hidden or config.intermediate_size
    return MLP(
        _linear(prefix + "up_proj", width, hidden, "column", config.mlp_bias),
        _linear(prefix + "down_proj", hidden, width, "row", config.mlp_bias),
        config.mlp_hidden_act,
    )


def _mixture(config: Any, prefix: str) -> Block:
    width = config.hidden_size
    latent = config.moe_latent_size
    hidden = config.moe_intermediate_size

    def expert(name: str, inputs: int, outputs: int) -> Linear:
        stored = f"{prefix}experts.{{expert}}.{name}.weight"
        loaded = f"{prefix}experts.{name}"
        count = config.n_routed_experts
        return Linear(stored, inputs, outputs, "expert", experts=count, loaded_name=loaded)

    before = after = None
    if latent is not None:
        before = _linear(prefix + "fc1_latent_proj", width, latent, "replicated", config.mlp_bias)
        after = _linear(prefix + "fc2_latent_proj", latent, width, "replicated", config.mlp_bias)
    up = expert("up_proj", latent or width, hidden)
    down = expert("down_proj", hidden, latent or width)
    return Mixture(
        GroupedRouter.from_config(config, prefix + "gate."),
        MLP(up, down, config.mlp_hidden_act),
        shared=_mlp(config, prefix + "shared_experts.", config.moe_shared_expert_intermediate_size),
        before=before,
        after=after,
    )


_MIXERS = {"linear_attention": _mamba, "full_attention": _attention, "mlp": _mlp, "moe": _mixture}


def _build(config: Any) -> Model:
    width = config.hidden_size
    eps = config.layer_norm_epsilon
    layers = [
        Residual(
            RMSNorm(f"backbone.layers.{layer}.norm.weight", width, eps),
            _MIXERS[kind](config, f"backbone.layers.{layer}.mixer."),
        )
        for layer, kind in enumerate(config.layers_block_type)
    ]
    norm = RMSNorm("backbone.norm_f.weight", width, eps)
    return Model(
        Input("backbone.embeddings.weight", config.vocab_size, width),
        layers,
        Head(norm, "lm_head.weight", tied=config.tie_word_embeddings),
        context_length=config.max_position_embeddings,
    )


FAMILY = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    build=_build,
    only={"auto_map": _AUTO_MAPS, "mamba_hidden_act": ("silu", "swish")},
    loaded_prefixes={"backbone.": "model."},
    carried_tensors=("mtp.*",),
    ignored_keys=(
        *("chunk_size", "use_mamba_kernels", "num_logits_to_keep"),  # how `transformers` runs it
        "num_hidden_layers",  # the length of `layers_block_type`
        # These go unread in a model without that kind of layer.
        *("intermediate_size", "mlp_bias", "mlp_hidden_act"),
        *("num_attention_heads", "num_key_value_heads", "head_dim"),
        *("n_routed_experts", "num_experts_per_tok", "n_group", "topk_group", "norm_topk_prob"),
        *("routed_scaling_factor", "moe_intermediate_size", "moe_shared_expert_intermediate_size"),
    ),
)
