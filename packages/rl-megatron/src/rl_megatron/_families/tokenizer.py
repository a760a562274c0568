"""A model's tokenizer."""

from typing import Any

from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec


def load_tokenizer(spec: ModelSpec) -> Any | None:
    """`None` if the folder has none, as `step` needs none."""
    if not any((spec.folder / x).exists() for x in ("tokenizer.json", "tokenizer_config.json")):
        return None
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(spec.folder)
    except Exception as error:  # transformers raises many unrelated types
        raise InputError(f"--model {spec.folder}: cannot load its tokenizer: {error}") from None
