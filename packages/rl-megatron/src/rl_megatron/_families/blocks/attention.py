"""Grouped-query attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rl_megatron._families.blocks.activations import sigmoid
from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import KVPages, WeightSpec
from rl_megatron._families.blocks.layers import RMSNorm
from rl_megatron._families.blocks.linear import Linear, Stack
from rl_megatron._families.blocks.rotary import Rotary

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops


class SharedHeads:
    """From a TP rank's columns of the queries, keys and values to its columns of their attention.

    TP cuts all three evenly, so no weight has a copy. With more ranks than key-value heads, the
    ranks that share a head join their columns of it. In exact mode they join their queries too and
    all attend for the whole group, since the kernel's order of adding the group's gradients cannot
    be split.

    Attributes:
        copies: How many neighbouring ranks then compute the same from the same keys.
    """

    def __init__(self, pages: KVPages, ops: Ops) -> None:
        self._pages = pages
        self._ops = ops
        self._sharers = ops.tp // pages.kv_heads or 1  # TP ranks for each key-value head
        self.copies = self._sharers if ops.is_exact else 1

    def of_queries(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self._pages.head_dim)

    def of_keys(self, x: Tensor) -> Tensor:
        """Whole heads of keys, or of values."""
        if self._sharers > 1:
            x = self._ops.widen(x, self._sharers, is_partial=self.copies == 1)
        return self.of_queries(x)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, sinks: Tensor | None = None
    ) -> Tensor:
        ops, copies = self._ops, self.copies
        if copies > 1:
            q = self.of_queries(ops.widen(q, copies))
        extra = () if sinks is None else (ops.widen(sinks, copies) if copies > 1 else sinks,)
        out = ops.attend(self._pages, q, k, v, scale, *extra).flatten(1)
        return ops.narrow(out, copies) if copies > 1 else out


class Attention(Block):
    """Attention as in Llama, from three "column" layers and a "row" one.

    Args:
        scale: Of the scores. By default, `1 / sqrt(head_dim)`.
        norms: Of the queries and of the keys.
        norm_all_heads: Whether those cover all heads together, rather than each head.
        gated: Whether `query` also gives a gate after each head's query. Its sigmoid scales that
            head's output.
        sinks: The stored name of each head's logit that joins the softmax and has no value.
        query_scale: From the tokens' positions to a factor on their queries.
    """

    returns_new_tensor = True

    def __init__(
        self,
        query: Linear,
        key: Linear,
        value: Linear,
        output: Linear,
        pages: KVPages,
        *,
        rotary: Rotary | None = None,
        scale: float | None = None,
        norms: tuple[RMSNorm, RMSNorm] | None = None,
        norm_all_heads: bool = False,
        gated: bool = False,
        sinks: str | None = None,
        query_scale: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.qkv = Stack({"query": query, "key": key, "value": value}, groups=pages.kv_heads)
        self.head_norms = None if norm_all_heads else norms
        self.whole_norms = norms if norm_all_heads else None
        self.output = output
        self.pages = pages
        self.rotary = rotary
        self.scale = scale
        self.gated = gated
        self.sinks = WeightSpec(sinks, (pages.heads,), "column") if sinks else None
        self.query_scale = query_scale

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        heads = SharedHeads(self.pages, ops)
        q, k, v = ops.unstack(self.qkv, ops.linear(self.qkv, x))
        if self.gated:
            q, gate = q.reshape(len(q), -1, 2, self.pages.head_dim).unbind(2)
        if self.whole_norms is not None:
            q = _over_all_heads(self.whole_norms[0], q, ops)
            k = _over_all_heads(self.whole_norms[1], k, ops)
        q, k, v = heads.of_queries(q), heads.of_keys(k), heads.of_keys(v)
        if self.head_norms is not None:
            q = self.head_norms[0].forward(q, ops)
            k = self.head_norms[1].forward(k, ops, copies=heads.copies)
        if v.requires_grad:
            v = v.contiguous()  # a view would keep the whole projection until the backward pass
        if self.rotary is not None:
            q, k = ops.rotate(self.rotary, q), ops.rotate(self.rotary, k)
        if self.query_scale is not None:
            q = q * self.query_scale(ops.positions).to(q.dtype)[:, None, None]
        sinks = None if self.sinks is None else ops.expand(self.sinks, q[:, :, 0])
        out = heads.attend(q, k, v, self.scale, sinks)
        if self.gated:
            out = out * sigmoid(gate.flatten(1), ops)
        return ops.linear(self.output, out)

    def tp_sizes(self) -> dict[str, int]:
        return {"keys' width": self.pages.kv_heads * self.pages.head_dim}

    def activations(self, tp: int) -> int:
        heads = self.pages.heads + max(self.pages.kv_heads, tp) + self.gated * self.pages.heads
        return self.qkv.inputs + 3 * heads * self.pages.head_dim


def _over_all_heads(norm: RMSNorm, x: Tensor, ops: Ops) -> Tensor:
    if ops.tp == 1:
        return norm.forward(x.flatten(1), ops)
    return ops.narrow(norm.forward(ops.widen(x, ops.tp), ops, copies=ops.tp), ops.tp)
