"""A family of models: one table from Hugging Face's config and tensor names to ours."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_megatron._errors import InputError, suggestion

LAYER = "model.layers.{layer}."
# What most decoders on Hugging Face call each thing. `None` is a tensor that most of them lack.
_USUAL_NAMES: dict[str, str | None] = {
    # In config.json:
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tied": "tie_word_embeddings",
    "activation": "hidden_act",
    "experts": None,
    "top_k": None,
    "expert_width": None,
    # In the safetensors files:
    "embedding": "model.embed_tokens.weight",
    "attention_norm": LAYER + "input_layernorm.weight",
    "query": LAYER + "self_attn.q_proj.weight",
    "key": LAYER + "self_attn.k_proj.weight",
    "value": LAYER + "self_attn.v_proj.weight",
    "query_bias": None,
    "key_bias": None,
    "value_bias": None,
    "query_norm": None,
    "key_norm": None,
    "attention_output": LAYER + "self_attn.o_proj.weight",
    "after_attention_norm": None,
    "mlp_norm": LAYER + "post_attention_layernorm.weight",
    "gate": LAYER + "mlp.gate_proj.weight",
    "up": LAYER + "mlp.up_proj.weight",
    "down": LAYER + "mlp.down_proj.weight",
    "router": None,
    "expert_gate": None,
    "expert_up": None,
    "expert_down": None,
    "after_mlp_norm": None,
    "final_norm": "model.norm.weight",
    "output": "lm_head.weight",
}
_GO_TOGETHER = (
    ("query_bias", "key_bias", "value_bias"),
    ("query_norm", "key_norm"),
    ("experts", "top_k", "expert_width", "router", "expert_gate", "expert_up", "expert_down"),
)


@dataclass(frozen=True)
class Family:
    """Tells Lockstep how to load, shard and save one kind of Hugging Face model.

    Attributes:
        model_type: As in `config.json`, such as `"qwen2"`.
        architecture: The `transformers` class, such as `"Qwen2ForCausalLM"`.
        names: From our name of a size or a tensor to the model's, where that differs from
            Llama's. `{layer}` and `{expert}` stand for numbers. Naming an optional tensor, such
            as `query_bias`, adds it to the computation, and `None` removes a norm. Parts with one
            name are stacked in that tensor.
        only: For each option of the config that changes the computation, the values that we
            compute. Any other is refused by name, unless it is null.
        options: From the config, as `transformers` reads it, to what else differs from Llama,
            such as `{"logit_scale": 0.125}`.
        loaded_names: The tensors that `transformers` renames or fuses when it loads them. A folder
            may use either form, and adapters use this one.
    """

    model_type: str
    architecture: str
    names: Mapping[str, str | None] = field(default_factory=dict)
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    options: Callable[[Any], Mapping[str, Any]] | None = None
    loaded_names: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for ours in sorted({*self.names, *self.loaded_names} - _USUAL_NAMES.keys()):
            raise InputError(f"a model has no part {ours!r}{suggestion(ours, _USUAL_NAMES)}")
        for together in _GO_TOGETHER:
            if 0 < len(self.names.keys() & set(together)) < len(together):
                raise InputError(f"a family names all of {', '.join(together)}, or none")


def all_names(family: Family) -> dict[str, str]:
    """The family's whole table, without the tensors that it lacks."""
    return {ours: theirs for ours, theirs in {**_USUAL_NAMES, **family.names}.items() if theirs}


@functools.cache
def built_in_families() -> dict[str, Family]:
    """The `FAMILY` of each file in `built_in/`, by its `model_type`."""
    files = pkgutil.iter_modules([str(Path(__file__).with_name("built_in"))])
    modules = (importlib.import_module(f"{__package__}.built_in.{file.name}") for file in files)
    return {module.FAMILY.model_type: module.FAMILY for module in modules}
