"""Gemma 4, for text. It is published inside `gemma4`.

Two things go from layer to layer beside the hidden state: an embedding for each layer, and the
keys and values that the last layers reuse. They travel as further columns of the hidden state, so
that pipeline stages and recomputation need not know of them.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.attention import SharedHeads
from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import KVPages, WeightSpec
from rl_megatron._families.blocks.feed_forward import ACTIVATIONS, GatedMLP, Mixture
from rl_megatron._families.blocks.layers import Residual, RMSNorm, Sequential
from rl_megatron._families.blocks.linear import Linear, Stack
from rl_megatron._families.blocks.model import Head, Input, Model
from rl_megatron._families.blocks.rotary import Rotary
from rl_megatron._families.blocks.routers import Router
from rl_megatron._families.family import Family, Nesting

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops


def _norm(config: Any, name: str, width: int | None = None) -> RMSNorm:
    return RMSNorm(f"{name}.weight", width or config.hidden_size, config.rms_norm_eps)


class _Input(Input):
    """The embedding, followed by one for each layer."""

    def __init__(self, config: Any) -> None:
        width, vocab = config.hidden_size, config.vocab_size
        super().__init__("model.embed_tokens.weight", vocab, width, scale=math.sqrt(width))
        self.each = config.hidden_size_per_layer_input
        if (size := config.vocab_size_per_layer_input) != vocab and self.each:
            raise InputError(f"vocab_size_per_layer_input = {size} must equal vocab_size")
        if self.each:
            total = config.num_hidden_layers * self.each
            name = "model.embed_tokens_per_layer.weight"
            self.layer_table = WeightSpec(name, (vocab, total), "column", kind="table")
            # An adapter here would get no gradient, since nothing before it is trained with LoRA.
            name = "model.per_layer_model_projection.weight"
            self.projection = Linear(name, width, total, "replicated", lora="never")
            self.norm = _norm(config, "model.per_layer_projection_norm", self.each)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        import torch

        hidden = super().forward(x, ops)
        if not self.each:
            return hidden
        projected = ops.linear(self.projection, hidden) * (1 / self.scale)
        projected = self.norm.forward(projected.unflatten(1, (-1, self.each)), ops).flatten(1)
        looked_up = ops.embed(self.layer_table, x, math.sqrt(self.each))
        return torch.cat([hidden, (projected + looked_up) * math.sqrt(0.5)], 1)


class _Attention(Block):
    """Its values have a norm without a gain. They may come from the keys' projection."""

    def __init__(self, config: Any, layer: int) -> None:
        prefix = f"model.layers.{layer}.self_attn."
        own = config.per_layer_config[layer]
        self.kind = config.layer_types[layer]
        window = config.sliding_window if self.kind == "sliding_attention" else None
        heads = config.num_attention_heads
        kv_heads = own.num_key_value_heads
        head_dim = own.head_dim
        self.pages = KVPages(heads, kv_heads, head_dim, window)
        self.rotary = Rotary.from_config(own, head_dim, layer_type=self.kind)
        self.eps = config.rms_norm_eps

        def linear(name: str, *sizes: Any) -> Linear:
            bias = f"{prefix}{name}_proj.bias" if config.attention_bias else None
            return Linear(f"{prefix}{name}_proj.weight", *sizes, bias=bias)

        width = config.hidden_size
        parts = {"query": linear("q", width, heads * head_dim, "column")}
        self.query_norm = _norm(config, prefix + "q_norm", head_dim)
        has_values = not config.attention_k_eq_v or window is not None
        if config.kv_sharing_modes[layer] != "reuse":
            self.key_norm = _norm(config, prefix + "k_norm", head_dim)
            for part in ("key", "value")[: 1 + has_values]:
                parts[part] = linear(part[0], width, kv_heads * head_dim, "column")
        self.qkv = Stack(parts, groups=kv_heads)
        self.output = linear("o", heads * head_dim, width, "row")

    def attend(self, x: Tensor, kv: Tensor | None, ops: Ops) -> tuple[Tensor, Tensor]:
        """The output, and the keys and values: those given, or else its own."""
        import torch

        heads = SharedHeads(self.pages, ops)
        q, *own = ops.unstack(self.qkv, ops.linear(self.qkv, x))
        q = ops.rotate(self.rotary, self.query_norm.forward(heads.of_queries(q), ops))
        if kv is None:
            own = [heads.of_keys(each) for each in own]
            k = ops.rotate(self.rotary, self.key_norm.forward(own[0], ops, copies=heads.copies))
            kv = torch.cat([k, ops.rms_norm(None, own[-1], self.eps)], 1)
        k, v = kv.reshape(len(q), 2, -1, self.pages.head_dim).unbind(1)
        return ops.linear(self.output, heads.attend(q, k, v, 1.0)), kv

    def tp_sizes(self) -> dict[str, int]:
        return {"keys' width": self.pages.kv_heads * self.pages.head_dim}

    def activations(self, tp: int) -> int:
        return self.qkv.inputs + 3 * self.output.inputs + 2 * _kv_width(self.pages, tp)


def _kv_width(pages: KVPages, tp: int) -> int:
    """A TP rank has its heads of all tokens, and passes them on as rows of its own tokens."""
    return 2 * max(pages.kv_heads, tp) * pages.head_dim


class _Router(Router):
    """It normalises its input, and has a learnt scale for each expert's weight."""

    def __init__(self, config: Any, prefix: str) -> None:
        width, experts = config.hidden_size, config.num_experts
        super().__init__(prefix + "proj.weight", width, experts, config.top_k_experts)
        self.weights = [dataclasses.replace(self.weights[0], is_bare=False)]
        self.norm = RMSNorm(prefix + "scale", width, config.rms_norm_eps)
        self.expert_scales = WeightSpec(prefix + "per_expert_scale", (experts,))

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.linear(self, self.norm.forward(x, ops) * (1 / math.sqrt(self.inputs)))

    def weigh(self, logits: Tensor, chosen: Tensor, ops: Ops) -> Tensor:
        scales = ops.expand(self.expert_scales, logits).gather(1, chosen)
        return super().weigh(logits, chosen, ops) * scales


class _Sum(Block):
    def __init__(self, first: Block, second: Block) -> None:
        self.blocks = first, second

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return self.blocks[0].forward(x, ops) + self.blocks[1].forward(x, ops)


def _feed_forward(config: Any, layer: int) -> Block:
    prefix = f"model.layers.{layer}."
    width = config.hidden_size
    activation = config.hidden_activation
    is_double = config.use_double_wide_mlp and config.kv_sharing_modes[layer] == "reuse"
    hidden = config.intermediate_size * (2 if is_double else 1)
    block: Block = Sequential(
        _norm(config, prefix + "pre_feedforward_layernorm"),
        GatedMLP.named(prefix + "mlp.", width, hidden, activation),
    )
    if config.enable_moe_block:
        sizes = width, config.moe_intermediate_size, config.num_experts
        mixture = Mixture(
            _Router(config, prefix + "router."),
            GatedMLP.experts(prefix + "experts.", *sizes, activation),
            before=_norm(config, prefix + "pre_feedforward_layernorm_2"),
            after=_norm(config, prefix + "post_feedforward_layernorm_2"),
        )
        dense = Sequential(block, _norm(config, prefix + "post_feedforward_layernorm_1"))
        block = _Sum(dense, mixture)
    return Residual(block, _norm(config, prefix + "post_feedforward_layernorm"))


class _Layer(Block):
    """Its input's columns: the hidden state, the remaining layers' embeddings, reused keys.

    Args:
        reused: The earlier layers' attention whose keys and values come with the input, by kind.
    """

    def __init__(self, config: Any, layer: int, reused: dict[str, KVPages]) -> None:
        prefix = f"model.layers.{layer}."
        self.width = config.hidden_size
        self.norm = _norm(config, prefix + "input_layernorm")
        self.attention = _Attention(config, layer)
        self.after_attention = _norm(config, prefix + "post_attention_layernorm")
        self.feed_forward = _feed_forward(config, layer)
        self.each = config.hidden_size_per_layer_input
        if self.each:
            name = prefix + "per_layer_input_gate.weight"
            self.gate = Linear(name, self.width, self.each, "replicated")
            name = prefix + "per_layer_projection.weight"
            self.projection = Linear(name, self.each, self.width, "replicated")
            self.after_embedding = _norm(config, prefix + "post_per_layer_input_norm")
        self.activation = ACTIVATIONS[config.hidden_activation]
        self.scalar = WeightSpec(prefix + "layer_scalar", (1,), trained=False)
        self.mode = config.kv_sharing_modes[layer]
        self.later_layers = config.num_hidden_layers - layer - 1
        # Behind a function, or this layer would count as declaring the others' pages.
        earlier = dict(reused)
        self._reused_widths = lambda tp: {kind: _kv_width(x, tp) for kind, x in earlier.items()}

    def extra_inputs(self, tp: int) -> int:
        return (1 + self.later_layers) * self.each + sum(self._reused_widths(tp).values())

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        import torch

        widths = self._reused_widths(ops.tp)
        reused: dict[str, Tensor] = {}
        passed = []
        if x.shape[1] > self.width:
            sizes = [self.width, self.each, self.later_layers * self.each, *widths.values()]
            x, embedding, *passed = x.split(sizes, 1)
            x = x.contiguous()  # a view would keep all columns until the backward pass
            reused = dict(zip(widths, passed[1:], strict=True))
        given = reused[self.attention.kind] if self.mode == "reuse" else None
        out, kv = self.attention.attend(self.norm.forward(x, ops), given, ops)
        if self.mode == "store":
            passed.append(kv.view(len(x), -1))
        x = self.feed_forward.forward(x + self.after_attention.forward(out, ops), ops)
        if self.each:
            gated = torch.cat([ops.linear(self.gate, x), embedding], 1)
            out = ops.gated_linear(self.projection, gated, self.activation)
            x = x + self.after_embedding.forward(out, ops)
        x = x * ops.constant(self.scalar).to(x.dtype)
        return torch.cat([x, *passed], 1) if passed and self.later_layers else x


def _build(config: Any) -> Model:
    if config.num_kv_shared_layers >= config.num_hidden_layers:
        raise InputError("num_kv_shared_layers leaves no layer to compute the keys and values")
    layers = []
    reused: dict[str, KVPages] = {}
    for number in range(config.num_hidden_layers):
        layers.append(layer := _Layer(config, number, reused))
        if layer.mode == "store":
            reused[layer.attention.kind] = layer.attention.pages
    head = Head(
        _norm(config, "model.norm"),
        "lm_head.weight",
        tied=config.tie_word_embeddings,
        logit_cap=config.final_logit_softcapping,
    )
    return Model(_Input(config), layers, head, context_length=config.max_position_embeddings)


FAMILY = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    build=_build,
    only={"use_bidirectional_attention": ("vision",)},
    # `Rotary` hands the first to `transformers`. The others count only with `enable_moe_block`.
    ignored_keys=("partial_rotary_factor", "num_experts", "top_k_experts", "moe_intermediate_size"),
    # The files have these also for the layers that reuse another's.
    carried_tensors=[f"model.layers.*.self_attn.{x}.*" for x in ("k_proj", "v_proj", "k_norm")],
)
PUBLISHED = Family(
    "gemma4",
    "Gemma4ForConditionalGeneration",
    nesting=Nesting({"model.": "model.language_model."}),
    carried_tensors=[
        f"model.{x}.*" for x in ("vision_tower", "embed_vision", "audio_tower", "embed_audio")
    ],
)
