"""A model on disk, described in our terms. Nothing else reads its config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    config: Mapping[str, Any]  # config.json as it is stored
    hf: Any  # the same as `transformers` reads it, with its defaults
    names: Mapping[str, str]  # the family's table
    files: Mapping[str, Path]  # each stored tensor's file
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context_length: int
    norm_eps: float
    tied: bool
    experts: int = 0  # in each of `expert_layers`
    top_k: int = 0
    expert_width: int = 0
    expert_layers: tuple[int, ...] = ()

    @property
    def leaves(self) -> int:
        """The most parts that TP can cut the model into. Every TP size divides it."""
        return math.gcd(self.kv_heads, self.mlp_width)

    @property
    def padded_vocab(self) -> int:
        return math.ceil(self.vocab_size / self.leaves) * self.leaves

    def has(self, part: str) -> bool:
        return part in self.names

    def name(self, part: str, layer: int = 0) -> str:
        """The Hugging Face name of one of our tensors."""
        return self.names[part].format(layer=layer)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model under its Hugging Face name."""
        width, query, key = self.width, self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts: dict[str, tuple[int, ...]] = {
            "embedding": (self.vocab_size, width),
            "attention_norm": (width,),
            "query": (query, width),
            "key": (key, width),
            "value": (key, width),
            "query_bias": (query,),
            "key_bias": (key,),
            "value_bias": (key,),
            "query_norm": (self.head_dim,),
            "key_norm": (self.head_dim,),
            "attention_output": (width, query),
            "mlp_norm": (width,),
            "gate": (self.mlp_width, width),
            "up": (self.mlp_width, width),
            "down": (width, self.mlp_width),
            "final_norm": (width,),
        }
        if not self.tied:
            parts["output"] = parts["embedding"]
        return {
            self.name(part, layer): shape
            for layer in range(self.layers)
            for part, shape in parts.items()
            if self.has(part)
        }
