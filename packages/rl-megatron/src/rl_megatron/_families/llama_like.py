"""Blocks for a model that a table of its differences from Llama can describe."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rl_megatron._errors import InputError, suggestion
from rl_megatron._families.blocks.attention import Attention
from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import KVPages, Sharding
from rl_megatron._families.blocks.feed_forward import ACTIVATIONS, GatedMLP, Mixture
from rl_megatron._families.blocks.layers import Residual, RMSNorm, Sequential
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.model import Head, Input, Model
from rl_megatron._families.blocks.rotary import Rotary
from rl_megatron._families.blocks.routers import Router

# From the config and a layer's number to a block of the family's own, or `None` for Llama's.
BlockMaker = Callable[[Any, int], Block | None]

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
    "sinks": None,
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
_COUNTS = ("width", "layers", "heads", "kv_heads", "vocab_size", "context_length")
_EXPERT_COUNTS = ("experts", "top_k", "expert_width")
# These count only where the family's own config has them. `transformers` ignores them elsewhere.
_BIASES = {
    "attention_bias": ("query", "key", "value", "attention_output"),
    "mlp_bias": ("gate", "up", "down"),
}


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
    gated_attention: bool = False  # the queries' tensor has a gate after each head's query
    query_scale: Callable[[Any], Any] | None = None  # from positions to a factor on the queries
    without: tuple[str, ...] = ()  # named tensors, or biases, that this config lacks
    unrotated_layers: tuple[int, ...] = ()
    partial_rotary: bool = False  # the model honours `partial_rotary_factor`
    dense_layers: tuple[int, ...] = ()  # of a mixture
    normalize_top_k: bool = True  # the chosen experts' weights add up to 1


def check_names(names: Mapping[str, str | None], loaded_names: Mapping[str, str]) -> None:
    for ours in sorted({*names, *loaded_names} - _USUAL_NAMES.keys()):
        raise InputError(f"a model has no part {ours!r}{suggestion(ours, _USUAL_NAMES)}")
    for together in _GO_TOGETHER:
        if 0 < len(names.keys() & set(together)) < len(together):
            raise InputError(f"a family names all of {', '.join(together)}, or none")


class LlamaLike:
    """Builds the `Model` of one config from a `Family`'s tables."""

    def __init__(
        self,
        config: Any,
        names: Mapping[str, str | None],
        loaded_names: Mapping[str, str],
        options: Mapping[str, Any],
    ) -> None:
        known = vars(Options())
        for name in sorted(options.keys() - known.keys()):
            raise InputError(f"a model has no option {name!r}{suggestion(name, known)}")
        self._config = config
        self._options = Options(**options)
        self._names = {ours: name for ours, name in {**_USUAL_NAMES, **names}.items() if name}
        self._loaded_names = loaded_names
        for option, parts in _BIASES.items():
            for part in parts if self._is_declared(option) and getattr(config, option) else ():
                self._names[f"{part}_bias"] = self._names[part].removesuffix("weight") + "bias"
        self._names = {x: name for x, name in self._names.items() if x not in self._options.without}
        self._sizes = self._read_sizes()
        self._width = self._sizes["width"]

    def build(self, mixer: BlockMaker, feed_forward: BlockMaker) -> Model:
        config = self._config
        sizes = self._sizes
        options = self._options
        layers = []
        for layer in range(sizes["layers"]):
            first = mixer(config, layer) or self._attention(layer)
            second = feed_forward(config, layer) or self._feed_forward(layer)
            layers.append(
                Sequential(
                    self._residual("attention", first, layer), self._residual("mlp", second, layer)
                )
            )
        head = Head(
            self._norm("final_norm", self._width),
            self._names["output"],
            tied=sizes["tied"],
            loaded_name=self._loaded_names.get("output"),
            logit_scale=options.logit_scale,
            logit_cap=options.logit_cap,
        )
        embedding = Input(
            self._names["embedding"],
            sizes["vocab_size"],
            self._width,
            scale=options.embedding_scale,
        )
        return Model(embedding, layers, head, context_length=sizes["context_length"])

    def _residual(self, name: str, block: Block, layer: int) -> Residual:
        before, after = (
            [self._norm(part, self._width, layer)] if part in self._names else []
            for part in (f"{name}_norm", f"after_{name}_norm")
        )
        return Residual(*before, block, *after, scale=self._options.residual_scale)

    def _attention(self, layer: int) -> Attention:
        sizes, options = self._sizes, self._options
        window = self._window(layer)
        head_dim = sizes["head_dim"]
        queries = sizes["heads"] * head_dim
        keys = sizes["kv_heads"] * head_dim
        gates = queries if options.gated_attention else 0
        norms = None
        if "query_norm" in self._names:
            norms = (
                self._norm("query_norm", queries if options.norm_all_heads else head_dim, layer),
                self._norm("key_norm", keys if options.norm_all_heads else head_dim, layer),
            )
        kinds = getattr(self._config, "layer_types", None)
        rotary = Rotary.from_config(
            self._config,
            head_dim,
            layer_type=kinds[layer] if kinds else None,
            partial=options.partial_rotary,
        )
        return Attention(
            self._linear("query", layer, self._width, queries + gates, "column"),
            self._linear("key", layer, self._width, keys, "column"),
            self._linear("value", layer, self._width, keys, "column"),
            self._linear("attention_output", layer, queries, self._width, "row"),
            KVPages(sizes["heads"], sizes["kv_heads"], head_dim, window),
            rotary=None if layer in options.unrotated_layers else rotary,
            scale=options.attention_scale,
            norms=norms,
            norm_all_heads=options.norm_all_heads,
            gated=options.gated_attention,
            sinks=_in_layer(self._names.get("sinks", ""), layer),
            query_scale=options.query_scale,
        )

    def _feed_forward(self, layer: int) -> Block:
        sizes, width = self._sizes, self._width
        if "experts" not in sizes or layer in self._options.dense_layers:
            hidden = self._read("mlp_width", is_count=True)
            return GatedMLP(
                self._linear("gate", layer, width, hidden, "column"),
                self._linear("up", layer, width, hidden, "column"),
                self._linear("down", layer, hidden, width, "row"),
                sizes["activation"],
            )
        router = Router(
            _in_layer(self._names["router"], layer),
            width,
            sizes["experts"],
            sizes["top_k"],
            normalize=self._options.normalize_top_k,
            loaded_name=_in_layer(self._loaded_names.get("router", ""), layer),
        )
        experts = GatedMLP(
            self._linear("expert_gate", layer, width, sizes["expert_width"], "expert"),
            self._linear("expert_up", layer, width, sizes["expert_width"], "expert"),
            self._linear("expert_down", layer, sizes["expert_width"], width, "expert"),
            sizes["activation"],
        )
        return Mixture(router, experts)

    def _linear(
        self, part: str, layer: int, inputs: int, outputs: int, sharding: Sharding
    ) -> Linear:
        return Linear(
            _in_layer(self._names[part], layer),
            inputs,
            outputs,
            sharding,
            bias=_in_layer(self._names.get(f"{part}_bias", ""), layer),
            experts=self._sizes.get("experts", 0),
            loaded_name=_in_layer(self._loaded_names.get(part, ""), layer),
        )

    def _norm(self, part: str, width: int, layer: int = 0) -> RMSNorm:
        name = _in_layer(self._names[part], layer)
        return RMSNorm(name, width, self._sizes["norm_eps"], offset=self._options.norm_offset)

    def _read_sizes(self) -> dict[str, Any]:
        config, names = self._config, self._names
        if getattr(config, "is_heterogeneous", False):
            raise InputError("per_layer_config needs a family with `build`")
        counts = (*_COUNTS, *_EXPERT_COUNTS * ("experts" in names))
        sizes = {x: self._read(x, is_count=x in counts) for x in (*counts, "norm_eps", "tied")}
        # A mixture's config may name a width for dense layers that it does not have.
        getattr(config, names["mlp_width"], None)
        if sizes.get("top_k", 0) > sizes.get("experts", 0):
            raise InputError(f"{names['top_k']} is above {names['experts']}")
        head_dim = getattr(config, names["head_dim"], None) or sizes["width"] // sizes["heads"]
        activation = getattr(config, names["activation"], "silu")
        if activation not in ACTIVATIONS:
            raise InputError(f"{names['activation']} = {json.dumps(activation)} is not supported")
        return sizes | {"head_dim": head_dim, "activation": activation}

    def _read(self, ours: str, *, is_count: bool) -> Any:
        key = self._names[ours]
        if not hasattr(self._config, key):
            raise InputError(f"there is no {key}; the family must name its {ours}")
        value = getattr(self._config, key)
        if is_count and not (isinstance(value, int) and value > 0):
            raise InputError(f"{key} must be a positive integer, not {value}")
        return value

    def _window(self, layer: int) -> int | None:
        config = self._config
        window = config.sliding_window if self._is_declared("sliding_window") else None
        kind = "full_attention" if window is None else "sliding_attention"
        if self._is_declared("layer_types") and window is not None:
            kind = config.layer_types[layer]
        # It is never a stray key: with it, `transformers` opens a Mistral as a Ministral.
        asked = getattr(config, "layer_types", None) or [kind] * (layer + 1)
        if asked[layer] != kind or kind not in ("full_attention", "sliding_attention"):
            raise InputError(f"layer_types with {', '.join(sorted(set(asked)))} is not supported")
        if window is not None and window < 1:
            raise InputError(f"sliding_window must be positive, not {window}")
        return window if kind == "sliding_attention" else None

    def _is_declared(self, option: str) -> bool:
        """Whether the config's class has it, and not just this file."""
        kind = self._config.__class__
        return hasattr(kind, option) or option in inspect.signature(kind.__init__).parameters


def _in_layer(name: str, layer: int) -> str:
    return name.replace("{layer}", str(layer))
