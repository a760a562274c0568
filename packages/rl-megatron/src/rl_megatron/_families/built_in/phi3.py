"""Phi-3: Mistral with fused projections."""

from rl_megatron._families.family import LAYER, Family

# Its folders point to a copy of the code that `transformers` now has built in.
_OWN_CODE = {
    "AutoConfig": "configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
}

FAMILY = Family(
    "phi3",
    "Phi3ForCausalLM",
    names={
        **dict.fromkeys(("query", "key", "value"), LAYER + "self_attn.qkv_proj.weight"),
        **dict.fromkeys(("gate", "up"), LAYER + "mlp.gate_up_proj.weight"),
    },
    only={"resid_pdrop": (0,), "embd_pdrop": (0,), "auto_map": (_OWN_CODE,)},
)
