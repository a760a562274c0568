"""DeepSeek-V3: latent attention, and after a few dense layers a grouped router's experts."""

from typing import Any

from rl_megatron._families.blocks.feed_forward import GatedMLP, Mixture
from rl_megatron._families.blocks.latent_attention import LatentAttention
from rl_megatron._families.blocks.routers import GroupedRouter
from rl_megatron._families.family import Family

# Its folders point to a copy of the code that `transformers` now has built in.
_OWN_CODE = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModel": "modeling_deepseek.DeepseekV3Model",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}
# `transformers` ignores these keys, but the models' own code and servers do not.
ROUTING = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}


def latent_attention(config: Any, layer: int) -> LatentAttention:
    return LatentAttention(config, f"model.layers.{layer}.self_attn.")


def mixture(config: Any, layer: int) -> Mixture:
    prefix, activation = f"model.layers.{layer}.mlp.", config.hidden_act
    width, hidden = config.hidden_size, config.moe_intermediate_size
    return Mixture(
        GroupedRouter.from_config(config, prefix + "gate."),
        GatedMLP.experts(prefix + "experts.", width, hidden, config.num_local_experts, activation),
        shared=GatedMLP.named(
            prefix + "shared_experts.", width, hidden * config.n_shared_experts, activation
        ),
    )


def mixture_after_dense_layers(config: Any, layer: int) -> Mixture | None:
    block = mixture(config, layer)  # also for a dense layer, so that its keys count as read
    return block if layer >= config.first_k_dense_replace else None


def prediction_layers(config: Any) -> list[str]:
    """The layers for multi-token prediction are numbered on from the model's own."""
    count = getattr(config, "num_nextn_predict_layers", 1)
    return [f"model.layers.{config.num_hidden_layers + at}.*" for at in range(count)]


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    mixer=latent_attention,
    feed_forward=mixture_after_dense_layers,
    only={"auto_map": (_OWN_CODE,), **ROUTING},
    carried_tensors=prediction_layers,
)
