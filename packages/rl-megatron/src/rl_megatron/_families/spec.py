"""A model on disk, described by its blocks. Nothing else reads its config."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rl_megatron._config.images import Images
from rl_megatron._errors import InputError
from rl_megatron._families.blocks.block import Block, declared
from rl_megatron._families.blocks.declarations import KVPages, WeightSpec
from rl_megatron._families.blocks.feed_forward import Mixture
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.model import SCORE_WEIGHT, Model, ScoreHead, ValueHead
from rl_megatron._families.blocks.rotary import Rotary
from rl_megatron._families.blocks.tower import Tower
from rl_megatron._families.family import Family
from rl_megatron._families.processor import Processor
from rl_megatron._families.quantized import Format, Quantized, quantization_in
from rl_megatron._families.tensors import AdapterSpec, TensorSpec, place_weights

# TP beyond the key-value heads ends at a host's GPUs in practice, and each leaf costs a little.
_MOST_EXTRA_LEAVES = 8
SHARD_BYTES = 4 << 30  # the most in one file of a model that we write

Classifier = Literal["sequence", "token"]


@dataclass(frozen=True)
class ForwardCost:
    """Gives a sample's forward FLOPs from its length."""

    per_token: int
    query_widths: tuple[tuple[int | None, int], ...]  # over all layers, for each window

    def __call__(self, length: int) -> int:
        total = self.per_token * length
        for window, width in self.query_widths:
            # Causal attention fills half a square, and a window cuts off its far corner.
            total += 2 * width * (length**2 - max(0, length - (window or length)) ** 2)
        return total


@dataclass(frozen=True)
class ModelSpec:
    """All that is known of a model before its weights are read. `find_model` makes one."""

    folder: Path
    config: Mapping[str, Any]  # config.json as it is stored
    hf: Any  # the language model's, as `transformers` reads it, with its defaults
    family: Family
    model: Model
    files: Mapping[str, Path] = field(default_factory=dict)  # each stored tensor's file
    side_files: Mapping[str, bytes] = field(default_factory=dict)  # the tokenizer's, and the like
    is_stored_as_loaded: bool = False  # the files have the names of the model in memory
    adapter: AdapterSpec | None = None  # with LoRA, on the policy and its critic
    is_policy: bool = False  # the model that drew the samples, so their routing is its own
    classifier: Classifier | None = None  # then it has a head of one label, and no output matrix
    is_generic: bool = False  # it has no family, and runs on `transformers`' own layers
    outer_hf: Any = None  # if the language model is nested in another, that one's config
    quantized: Mapping[str, Quantized] = field(default_factory=dict)  # by their plain names
    quantize_to: Format | None = None  # for frozen projections that the files hold plain
    carried_patterns: tuple[str, ...] = ()
    # The stored tensors that no block declares and that exports keep, with their shapes.
    carried: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    images: Images = field(default_factory=Images)  # the settings

    def __post_init__(self) -> None:
        # Replayed routing and the load's counts are arrays of [layers, experts or top k].
        routers = {(x.router.experts, x.router.top_k) for x in self.mixtures}
        if len(routers) > 1 or len(self.mixtures) > len(self.expert_layers):
            raise InputError("a layer may have one Mixture, and all need equal experts and top_k")
        # Pipeline stages would each train a copy of a shared weight, and layers would overwrite
        # each other's keys.
        parts = self.model.input, *self.model.layers, self.model.head
        for kind in (WeightSpec, KVPages):
            for shared, uses in Counter(x for part in parts for x in declared(part, kind)).items():
                if uses > 1:
                    raise InputError(f"two layers share {getattr(shared, 'name', 'one KVPages')}")

    @property
    def whole_hf(self) -> Any:
        return self.outer_hf or self.hf

    @property
    def tower(self) -> Tower | None:
        return self.model.input.tower

    @functools.cached_property
    def processor(self) -> Processor:
        if self.tower is None:
            raise InputError(f"it has images, and {self.folder} takes only text")
        return Processor(self.tower, self.side_files, self.images)

    @functools.cached_property
    def frozen(self) -> frozenset[WeightSpec]:
        """Weights that no network trains, and that no checkpoint holds."""
        if self.tower is None or self.images.train_tower:
            return frozenset()
        return frozenset(self.tower.weights.values())

    @property
    def reserved_ids(self) -> tuple[int, ...]:
        """Those that are never drawn."""
        return self.tower.reserved_ids if self.tower else ()

    @property
    def pad_token_id(self) -> int | None:
        """Where `transformers`' classifiers look for it: in a nested model, the inner config."""
        own = self.config.get("text_config") or self.config
        return own.get("pad_token_id", getattr(self.hf, "pad_token_id", None))

    @property
    def vocab_size(self) -> int:
        return self.model.input.table.shape[0]

    @property
    def width(self) -> int:
        return self.model.input.table.shape[1]

    @property
    def layers(self) -> int:
        return len(self.model.layers)

    @functools.cached_property
    def context_length(self) -> int:
        limits = [rotary.max_length for rotary in declared(self.model, Rotary)]
        return min([self.model.context_length, *filter(None, limits)])

    @functools.cached_property
    def pages(self) -> list[KVPages]:
        return declared(self.model, KVPages)

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(pages.window for pages in self.pages)

    @functools.cached_property
    def mixtures(self) -> list[Mixture]:
        return declared(self.model, Mixture)

    @functools.cached_property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(at for at, x in enumerate(self.model.layers) if declared(x, Mixture))

    @property
    def experts(self) -> int:
        """In each of `expert_layers`."""
        return self.mixtures[0].router.experts if self.mixtures else 0

    @property
    def top_k(self) -> int:
        return self.mixtures[0].router.top_k if self.mixtures else 0

    @functools.cached_property
    def cost(self) -> ForwardCost:
        widths: Counter[int | None] = Counter()
        for pages in self.pages:
            widths[pages.window] += pages.heads * pages.head_dim
        per_token = self.model.flops() + 2 * self.width * self.vocab_size
        return ForwardCost(per_token, tuple(widths.items()))

    @functools.cached_property
    def tp_sizes(self) -> dict[int, str]:
        """What every TP size must divide, each with a name for messages."""
        # By size, so that a message names each number once.
        sizes = {pages.heads: "heads" for pages in self.pages}
        for block in declared(self.model, Block):
            for name, size in block.tp_sizes().items():
                sizes.setdefault(size, name)
        for weight in self.tensors:
            is_split = weight.sharding in ("column", "row") and weight.kind != "table"
            if is_split and all((size := weight.shape[weight.split_dim]) % x for x in sizes):
                sizes[size] = weight.name
        return sizes

    @functools.cached_property
    def leaves(self) -> int:
        """How many slices exact mode cuts each weight into: the largest TP that it can take."""
        most = math.gcd(*self.tp_sizes) or 1
        kv_heads = math.gcd(*(pages.kv_heads for pages in self.pages)) or 1
        leaves = math.gcd(kv_heads, most)
        # Further slices let TP go past the key-value heads, by sharing a head among ranks.
        while leaves >= kv_heads and 2 * leaves <= _MOST_EXTRA_LEAVES and most // leaves % 2 == 0:
            leaves *= 2
        return leaves

    def padded_vocab(self, tp: int) -> int:
        multiple = math.lcm(self.leaves, tp)
        return math.ceil(self.vocab_size / multiple) * multiple

    @functools.cached_property
    def tensors(self) -> dict[WeightSpec, TensorSpec]:
        """The place of each weight that the blocks declare, from the input to the output."""
        weights = declared(self.model, WeightSpec)
        if self.classifier and not self.model.head.tied:
            weights.remove(self.model.output)
        return place_weights(weights, self.is_stored_as_loaded)

    @functools.cached_property
    def packed(self) -> dict[WeightSpec, Format]:
        """The matrices that are held quantised while they are frozen."""
        found: dict[WeightSpec, Format] = {}
        for linear in declared(self.model, Linear):
            is_projection = all(weight.lora == "default" for weight in linear.weights)
            form = self._stored_format(linear) or (self.quantize_to if is_projection else None)
            found |= dict.fromkeys(linear.weights, form) if form else {}
        # A small model's tables are a fifth of it or more. Four bits would harm its logits.
        for weight in self.tensors if self.quantize_to else ():
            if weight.kind == "table" and weight.shape[0] == self.vocab_size:
                found[weight] = "int8"
        return found

    def _stored_format(self, linear: Linear) -> Format | None:
        """The parts of a `Stack` are one matrix in memory, so all must have the same."""
        first = linear.weights[0]
        if not self.files:  # `estimate` has only the config, so it goes by what is usual
            method = quantization_in(self.config).get("quant_method")
            is_usual = first.lora == "default" and (method == "fp8" or first.sharding == "expert")
            return method if is_usual else None
        names = (name for weight in linear.weights for name in self.tensors[weight].stored)
        kinds = {x and (x.format, x.block) for x in map(self.quantized.get, names)}
        kind = kinds.pop()
        # Blocks must run along the inputs, as those of MXFP4 do in a transposed tensor.
        return (
            kind[0] if kind and not kinds and (kind[0] == "mxfp4") == first.is_transposed else None
        )

    def value_head(self, *, critic: bool) -> ValueHead | ScoreHead | None:
        """What stands in for the output matrix, in a critic or a classifier.

        Its weights are not among `tensors`: they are trained with LoRA too, and start at zero
        unless the files have them.
        """
        if critic:
            return ValueHead(self.model.head, self.width)
        return ScoreHead(self.model.head, self.width) if self.classifier else None

    def factors(self, tensor: TensorSpec) -> tuple[TensorSpec, ...]:
        return self.adapter.factors(tensor) if self.adapter else ()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, the adapter's too, under the name that it has in a checkpoint."""
        held = (tensor for weight, tensor in self.tensors.items() if weight not in self.frozen)
        tensors = [x for own in held for x in (own, *self.factors(own))]
        head = {SCORE_WEIGHT: (1, self.width)} if self.classifier else {}
        return {tensor.name: tensor.shape for tensor in tensors} | head

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model's files."""
        tensors = self.tensors.values()
        return {name: tensor.stored_shape for tensor in tensors for name in tensor.stored}
