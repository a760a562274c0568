"""Our attention in a stock `transformers` model. No other module imports that library."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._attention import attention
from ._blocks import upload
from ._eager import never_compiled
from ._packing import Packing
from ._recurrent.mixers import follow_packing, recurrent_layers

NAME = "rl_attention"
_LAYER_TYPES = {"full_attention", "sliding_attention", "mlp", "moe"}
# What a model may ask of its attention function, and we do not compute.
_MISSING = {
    "softcap": "soft cap",
    "position_bias": "position bias",
}


def use_in_transformers(model: Any) -> None:
    """Lets a `transformers` text model take `packing=`: packed samples, trees, or a rank's share.

        use_in_transformers(model)
        logits = model(input_ids=tokens[None], packing=Packing([0, 5, 12])).logits

    Position ids follow from the `Packing`, and `exact_chunk=` may go with it. A call without
    `packing`, such as `generate`'s, runs on the library's own SDPA and recurrent layers.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    decoder = model.get_decoder()
    kinds = list(getattr(decoder.config, "layer_types", None) or ())
    recurrent = recurrent_layers(decoder)
    others = set(kinds) - _LAYER_TYPES
    if len(recurrent) == kinds.count("linear_attention"):
        others.discard("linear_attention")
    if others:
        raise ValueError(f"layers of type {', '.join(sorted(others))} cannot follow a Packing")
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(NAME)
    if decoder.config._attn_implementation != NAME:
        raise ValueError(f"{type(decoder).__name__} does not use transformers' attention interface")
    for layer in recurrent:
        follow_packing(layer)
    if _prepare not in decoder._forward_pre_hooks.values():
        decoder.register_forward_pre_hook(_prepare, with_kwargs=True)


@never_compiled
def _prepare(decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
    """Gives a packed call its position ids, and keeps the model from building a mask or a cache."""
    packing = kwargs.get("packing")
    if packing is None:
        return None
    if not isinstance(packing, Packing):
        raise TypeError(f"packing must be a Packing, not {type(packing).__name__}")
    for name in ("attention_mask", "past_key_values", "cache"):
        if kwargs.get(name) is not None:
            raise ValueError(f"a packed batch has no padding and no past: leave out {name}")
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    tokens = next((x for x in given if x is not None), None)
    if tokens is None or tokens.shape[:2] != (1, packing.tokens):
        shape = None if tokens is None else list(tokens.shape)
        raise ValueError(f"the input must be one row of {packing.tokens} tokens, not {shape}")
    # The library passes on a mask of four dimensions as it is.
    changes = {"attention_mask": tokens.new_empty((0,) * 4, dtype=torch.bool), "use_cache": False}
    if kwargs.get("position_ids") is None:
        changes["position_ids"] = upload(packing._placement.depths(), tokens.device).long()[None]
    return args, kwargs | changes


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | None = None,
    exact_chunk: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From `[1, heads, tokens, head_dim]` to `[1, tokens, heads, head_dim]`."""
    for name, feature in _MISSING.items():
        if options.get(name) is not None:
            raise ValueError(f"{type(module).__name__} needs a {feature}, which rl-attention lacks")
    if packing is None:
        if attention_mask is not None and not attention_mask.numel():
            raise ValueError(f"the model does not pass `packing` on to {type(module).__name__}")
        if options.get("s_aux") is not None:
            return _with_sinks(query, key, value, attention_mask, **options), None
        from transformers import AttentionInterface

        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    if options.get("dropout"):
        raise ValueError("rl-attention has no dropout: set the model's attention dropout to 0")
    causal = options.get("is_causal")
    # Under autocast, the rotary embedding leaves q and k wider than v.
    q, k, v = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    out = attention(
        q,
        k,
        v,
        packing,
        causal=getattr(module, "is_causal", True) if causal is None else causal,
        window=options.get("sliding_window"),
        scale=options.get("scaling"),
        sinks=options.get("s_aux"),
        exact_chunk=exact_chunk,
    )
    return out[None], None


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """An unpacked call. The library's SDPA would drop the sinks, so each becomes one more key.

    That key and its value are zeros, and the mask adds the sink to its score.
    """
    batch, heads, queries, _ = q.shape
    if mask is None:  # the library's way to say causal, or for one query that all are seen
        mask = q.new_ones(queries, k.shape[2], dtype=torch.bool)
        mask = mask.tril() if queries > 1 else mask
    if mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    sinks = options["s_aux"].to(q.dtype).view(heads, 1, 1)
    mask = torch.cat([x.expand(batch, heads, queries, -1) for x in (mask, sinks)], 3)
    k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).contiguous()
