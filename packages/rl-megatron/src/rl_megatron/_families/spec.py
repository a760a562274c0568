"""A model on disk, described in our terms. Nothing else reads its config."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_megatron._families.tensors import AdapterSpec, TensorSpec, describe_tensors

# TP beyond the key-value heads ends at a host's GPUs in practice, and each leaf costs a little.
_MOST_EXTRA_LEAVES = 8
SHARD_BYTES = 4 << 30  # the most in one file of a model that we write


@dataclass(frozen=True)
class Options:
    """How a model computes where it is not as Llama does. `Family.options` gives these."""

    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of a block's output, before it is added
    attention_scale: float | None = None  # by default, 1 / sqrt(head_dim)
    logit_scale: float = 1.0
    logit_cap: float | None = None
    norm_offset: float = 0.0  # added to every norm's gain
    norm_all_heads: bool = False  # one query norm and one key norm over all heads together
    unrotated_layers: tuple[int, ...] = ()
    dense_layers: tuple[int, ...] = ()  # of a mixture
    normalize_top_k: bool = True  # the chosen experts' weights add up to 1


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    config: Mapping[str, Any]  # config.json as it is stored
    hf: Any  # the same as `transformers` reads it, with its defaults
    names: Mapping[str, str]  # the family's table, as this folder spells it
    loaded_names: Mapping[str, str]  # and as `transformers` does in memory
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
    activation: str  # "silu" or "gelu"
    windows: tuple[int | None, ...]  # how many keys each layer's tokens see
    options: Options
    experts: int = 0  # in each of `expert_layers`
    top_k: int = 0
    expert_width: int = 0
    files: Mapping[str, Path] = field(default_factory=dict)  # each stored tensor's file
    adapter: AdapterSpec | None = None  # with LoRA, on the policy and its critic
    is_policy: bool = False  # the model that drew the samples, so their routing is its own

    @functools.cached_property
    def expert_layers(self) -> tuple[int, ...]:
        layers = range(self.layers if self.experts else 0)
        return tuple(layer for layer in layers if layer not in self.options.dense_layers)

    @property
    def split_sizes(self) -> dict[str, int]:
        """What every TP size must divide."""
        sizes = {"heads": self.heads, "keys' width": self.kv_heads * self.head_dim}
        is_dense = len(self.expert_layers) < self.layers
        return sizes | ({"feed-forward width": self.mlp_width} if is_dense else {})

    @functools.cached_property
    def leaves(self) -> int:
        """The most parts that TP can cut the model into in exact mode."""
        most = math.gcd(*self.split_sizes.values())
        leaves = math.gcd(self.kv_heads, most)
        while (
            leaves >= self.kv_heads and 2 * leaves <= _MOST_EXTRA_LEAVES and most // leaves % 2 == 0
        ):
            leaves *= 2
        return leaves

    def padded_vocab(self, tp: int) -> int:
        multiple = math.lcm(self.leaves, tp)
        return math.ceil(self.vocab_size / multiple) * multiple

    @functools.cached_property
    def tensors(self) -> dict[tuple[str, int | None], TensorSpec]:
        """Each of the model's own tensors, by our name of its part and by its layer, if any."""
        return describe_tensors(self)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, the adapter's too, under the name that it has in a checkpoint."""
        shapes = {tensor.name: tensor.shape for tensor in self.tensors.values()}
        for tensor in self.tensors.values():
            if self.adapter is not None and tensor.module in self.adapter.modules:
                shapes |= {factor.name: factor.shape for factor in self.adapter.factors(tensor)}
        return shapes

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model's files."""
        tensors = self.tensors.values()
        return {name: tensor.stored_shape for tensor in tensors for name in tensor.stored}
