"""Phi-3: Mistral with fused projections, and perhaps a partial rotary embedding."""

from rl_megatron._families.family import Family
from rl_megatron._families.llama_like import LAYER

# Its folders point to a copy of the code that `transformers` now has built in.
_OWN_CODE = {
    "AutoConfig": "configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
}
# Phi-4 has an empty map. Phi-4-mini's names a tokenizer too, which `transformers` never reads.
_AUTO_MAPS: tuple[dict[str, str], ...] = (
    _OWN_CODE,
    {},
    _OWN_CODE | {"AutoTokenizer": "Xenova/gpt-4o"},
)

FAMILY = Family(
    "phi3",
    "Phi3ForCausalLM",
    names={
        **dict.fromkeys(("query", "key", "value"), LAYER + "self_attn.qkv_proj.weight"),
        **dict.fromkeys(("gate", "up"), LAYER + "mlp.gate_up_proj.weight"),
    },
    only={"auto_map": _AUTO_MAPS},
    options=lambda _: {"partial_rotary": True},
    ignored_keys=("original_max_position_embeddings",),  # `rope_parameters` has a copy
)
