"""SmolLM3: Llama with no rotary embedding in some layers."""

from rl_megatron._families.family import Family

FAMILY = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    # In spite of its name, this list has a 1 for each layer that rotates.
    options=lambda config: {
        "unrotated_layers": tuple(at for at, on in enumerate(config.no_rope_layers) if not on)
    },
    ignored_keys=("use_sliding_window",),  # `layer_types` follows from it, and sets the masks
)
