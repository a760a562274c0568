"""Grouped-query attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import KVPages
from rl_megatron._families.blocks.layers import RMSNorm
from rl_megatron._families.blocks.linear import Linear, Stack
from rl_megatron._families.blocks.rotary import Rotary
from rl_megatron._families.blocks.routers import sigmoid

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops


class Attention(Block):
    """Attention as in Llama, from three "column" layers and a "row" one.

    TP cuts the queries, keys and values evenly, so no weight has a copy. With more ranks than
    key-value heads, the ranks that share a head join their columns of it. In exact mode they join
    their queries too and all attend for the whole group, since the kernel's order of adding the
    group's gradients cannot be split.

    Args:
        scale: Of the scores. By default, `1 / sqrt(head_dim)`.
        norms: Of the queries and of the keys.
        norm_all_heads: Whether those cover all heads together, rather than each head.
        gated: Whether `query` also gives a gate after each head's query. Its sigmoid scales that
            head's output.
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
    ) -> None:
        self.qkv = Stack({"query": query, "key": key, "value": value}, groups=pages.kv_heads)
        self.head_norms = None if norm_all_heads else norms
        self.whole_norms = norms if norm_all_heads else None
        self.output = output
        self.pages = pages
        self.rotary = rotary
        self.scale = scale
        self.gated = gated

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        pages = self.pages
        sharers = ops.tp // pages.kv_heads or 1  # TP ranks for each key-value head
        attends_for_all = ops.is_exact and sharers > 1
        q, k, v = ops.unstack(self.qkv, ops.linear(self.qkv, x))
        if self.gated:
            q, gate = q.reshape(len(q), -1, 2, pages.head_dim).unbind(2)
        if self.whole_norms is not None:
            q = _over_all_heads(self.whole_norms[0], q, ops)
            k = _over_all_heads(self.whole_norms[1], k, ops)
        if sharers > 1:
            k, v = (ops.widen(each, sharers, is_partial=not attends_for_all) for each in (k, v))
        shape = q.shape[0], -1, pages.head_dim
        q, k, v = q.reshape(shape), k.reshape(shape), v.reshape(shape)
        if self.head_norms is not None:
            q = self.head_norms[0].forward(q, ops)
            k = self.head_norms[1].forward(k, ops, copies=sharers if attends_for_all else 1)
        if v.requires_grad:
            v = v.contiguous()  # a view would keep the whole projection until the backward pass
        if self.rotary is not None:
            q, k = ops.rotate(self.rotary, q), ops.rotate(self.rotary, k)
        if attends_for_all:
            q = ops.widen(q, sharers).view(shape)
        out = ops.attend(pages, q, k, v, self.scale).flatten(1)
        if attends_for_all:
            out = ops.narrow(out, sharers)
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
