"""A layer's attention block."""

from math import lcm

import torch.nn.functional as F
from torch import Tensor

from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.exchange import Narrow, Widen
from rl_megatron._model.functions import Norm, Project, Rotate, apply
from rl_megatron._model.projection import Projection
from rl_megatron._model.row import Row
from rl_megatron._model.weights import WeightMaker


class Attention:
    """TP cuts the queries, keys and values evenly, so no weight has a copy.

    With more ranks than key-value heads, a head's *sharers* join their columns of it. In exact
    mode they join their queries too and all attend for the whole group, since the kernel's order
    of adding the group's gradients cannot be split.
    """

    def __init__(self, make: WeightMaker, math: Arithmetic, layer: int) -> None:
        spec, tp, is_exact = make.spec, math.ranks.tp.size(), math.exact_chunk is not None
        self._math, self._layer = math, layer
        self._options = {"window": spec.windows[layer], "scale": spec.options.attention_scale}
        self._sharers = max(1, tp // spec.kv_heads)
        self._attends_for_all = is_exact and self._sharers > 1
        self._q_shape = spec.heads // tp, spec.head_dim
        self._kv_shape = max(1, spec.kv_heads // tp), spec.head_dim

        # Each leaf's rows lie together, so that they are the same leaves at every TP size.
        slabs = lcm(spec.kv_heads, spec.leaves if is_exact else tp)
        self._slabs = slabs // tp
        self._widths = [n * spec.head_dim // slabs for n in (spec.heads, *[spec.kv_heads] * 2)]
        self._inward = Projection(
            make, math, layer, ("query", "key", "value"), "outputs", self._slabs
        )
        self._outward = Projection(make, math, layer, ("attention_output",), "inputs")

        self._head_norms = self._whole_norms = None
        if ("query_norm", layer) in spec.tensors and spec.options.norm_all_heads:
            self._whole_norms = [Norm(make, math, x, layer, tp) for x in ("query_norm", "key_norm")]
        elif ("query_norm", layer) in spec.tensors:
            key_norm = Norm(make, math, "key_norm", layer, self._sharers if is_exact else 1)
            self._head_norms = Norm(make, math, "query_norm", layer), key_norm

    def __call__(self, x: Tensor, row: Row) -> Tensor:
        qkv = apply(Project, x, self._inward, row)
        filler = len(qkv) - row.tokens
        q, k, v = self._heads(qkv[:-filler] if filler else qkv)
        if (angles := row.angles[self._layer]) is not None:
            q, k = apply(Rotate, q, angles), apply(Rotate, k, angles)
        if self._attends_for_all:
            q = self._widen(q, self._sharers).unflatten(1, (-1, self._q_shape[1]))
        out = row.attend(self._layer, q, k, v, **self._options).flatten(1)
        if self._attends_for_all:
            out = apply(Narrow, out, self._math, self._sharers)
        return apply(Project, F.pad(out, (0, 0, 0, filler)) if filler else out, self._outward, row)

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = qkv.shape[0]
        q, k, v = qkv.view(tokens, self._slabs, sum(self._widths)).split_with_sizes(self._widths, 2)
        if self._whole_norms is not None:
            q, k = map(self._over_all_heads, self._whole_norms, (q, k))
        if self._sharers > 1:
            k, v = (self._widen(x, self._sharers, not self._attends_for_all) for x in (k, v))
        q, k = q.reshape(tokens, *self._q_shape), k.reshape(tokens, *self._kv_shape)
        if self._head_norms is not None:
            q, k = self._head_norms[0](q), self._head_norms[1](k)
        v = v.reshape(tokens, *self._kv_shape)
        # A view would keep all of `qkv` until the backward pass.
        return q, k, v.contiguous() if v.requires_grad else v

    def _over_all_heads(self, norm: Norm, x: Tensor) -> Tensor:
        if (tp := self._math.ranks.tp.size()) == 1:
            return norm(x.flatten(1))
        return apply(Narrow, norm(self._widen(x, tp)), self._math, tp)

    def _widen(self, x: Tensor, sharers: int, is_partial: bool = False) -> Tensor:
        return apply(Widen, x.flatten(1), self._math, sharers, is_partial)
