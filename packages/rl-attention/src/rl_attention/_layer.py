"""An attention layer whose q, k and v are views of one projection wherever that is safe."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._attention import attention, report_fault
from ._backend import Backend
from ._checks import check_count, check_heads, check_options
from ._packing import Integers, Packing
from ._registry import find_backend

#: `(q, k, position_embeddings, x.shape) -> (q, k)`
PositionApplier = Callable[[Tensor, Tensor, Any, torch.Size], tuple[Tensor, Tensor]]


class PackedAttention(nn.Module):
    """Projection to q, k and v, optional norm and position embedding, `attention`, projection.

    `qkv_proj` writes `[all of q, all of k, all of v]` for each token. `qk_norm` is an RMS norm over
    each head or over the whole width. `position_applier` replaces the rotary embedding.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        causal: bool = True,
        window: int | None = None,
        scale: float | None = None,
        qkv_bias: bool = True,
        proj_bias: bool = True,
        qk_norm: Literal["head", "width"] | None = None,
        norm_eps: float = 1e-6,
        position_applier: PositionApplier | None = None,
        backend: str | Backend | None = None,
        exact_chunk: int | None = None,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_count("embed_dim", embed_dim)
        check_count("num_heads", num_heads)
        check_count("num_kv_heads", num_kv_heads)
        check_heads(num_heads, num_kv_heads)
        if head_dim is None:
            if embed_dim % num_heads:
                raise ValueError(f"embed_dim {embed_dim} does not divide into {num_heads} heads")
            head_dim = embed_dim // num_heads
        check_count("head_dim", head_dim)
        check_options(window, scale, exact_chunk)
        if qk_norm not in (None, "head", "width"):
            raise ValueError(f"qk_norm must be None, 'head' or 'width', not {qk_norm!r}")

        self.embed_dim = embed_dim
        self.head_dim = head_dim
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.causal = causal
        self.window = window
        self.scale = scale
        self.qk_norm = qk_norm
        self.position_applier = position_applier
        self.backend = None if backend is None else find_backend(backend)
        self.exact_chunk = exact_chunk
        self.qkv_proj = nn.Linear(embed_dim, (num_heads + 2 * num_kv_heads) * head_dim, qkv_bias)
        self.proj = nn.Linear(num_heads * head_dim, embed_dim, proj_bias)
        if qk_norm is not None:
            self.q_norm, self.k_norm = (
                nn.RMSNorm(head_dim if qk_norm == "head" else heads * head_dim, norm_eps)
                for heads in (num_heads, num_kv_heads)
            )
        needs_dense = qk_norm == "width" or position_applier is not None
        # Whichever built-in back end the device picks, it takes views.
        takes_views = self.backend is None or self.backend.takes_strided
        #: Whether the back end gets views. It is read at each call.
        self.pass_strided_qkv: bool = takes_views and not needs_dense

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Integers | Packing,
        position_embeddings: Any = None,
        *,
        positions: Integers | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> Tensor:
        """`x` is `[tokens, embed_dim]`; `position_embeddings` is a rotary `(cos, sin)`."""
        try:
            qkv = self._project_in(x, position_embeddings)
        except Exception as error:
            report_fault(error, cu_seqlens, positions, group)
            raise
        out = attention(
            *qkv,
            cu_seqlens,
            causal=self.causal,
            window=self.window,
            scale=self.scale,
            positions=positions,
            group=group,
            backend=self.backend,
            exact_chunk=self.exact_chunk,
        )
        return self._project_out(out, x)

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        heads = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
        return qkv.unflatten(1, (sum(heads), self.head_dim)).split(heads, 1)

    def _project_in(self, x: Tensor, position_embeddings: Any) -> tuple[Tensor, Tensor, Tensor]:
        if x.dim() < 2 or x.shape[-1] != self.embed_dim:
            raise ValueError(f"x must be [..., tokens, {self.embed_dim}], not {list(x.shape)}")
        q, k, v = self._split(self.qkv_proj(x).flatten(0, -2))
        if not self.pass_strided_qkv:
            q, k, v = (part.clone(memory_format=torch.contiguous_format) for part in (q, k, v))
        if self.qk_norm is not None:
            q, k = self._normalize(self.q_norm, q), self._normalize(self.k_norm, k)
        if position_embeddings is not None and self.position_applier is not None:
            applied = self.position_applier(q, k, position_embeddings, x.shape)
            q, k = (part.flatten(0, -3).to(v.dtype).contiguous() for part in applied)
        elif position_embeddings is not None:
            q, k = (_rotate(part, position_embeddings) for part in (q, k))
        return q, k, v

    def _normalize(self, norm: nn.Module, x: Tensor) -> Tensor:
        dense = x.contiguous()
        return norm(dense if self.qk_norm == "head" else dense.flatten(1)).view_as(x).to(x.dtype)

    def _project_out(self, out: Tensor, x: Tensor) -> Tensor:
        return self.proj(out.contiguous().view(*x.shape[:-1], self.num_heads * self.head_dim))


def _rotate(x: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """Rotary embedding that pairs each head's first half with its second."""
    if len(tables) != 2 or not all(isinstance(table, Tensor) for table in tables):
        raise TypeError("rotary position_embeddings must be a pair of tensors, (cos, sin)")
    cos, sin = tables
    tokens, _, head_dim = x.shape
    fits = cos.shape == sin.shape and cos.dim() > 1 and cos.shape[:-1].numel() == tokens
    if not fits or head_dim % 2 or cos.shape[-1] not in (head_dim, head_dim // 2):
        raise ValueError(
            f"rotary cos and sin must be [{tokens}, head_dim or half of it] for an even head_dim; "
            f"head_dim is {head_dim} and they are {list(cos.shape)} and {list(sin.shape)}"
        )
    repeats = head_dim // cos.shape[-1]
    cos, sin = (table.flatten(0, -2).repeat(1, repeats)[:, None] for table in (cos, sin))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    first, second = wide.chunk(2, -1)
    return (wide * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)
