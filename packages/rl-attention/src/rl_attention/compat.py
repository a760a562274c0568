"""The layer under the names of SGLang's `sglang.srt.layers.attention.vision`."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ._attention import attention
from ._checks import check_count
from ._layer import PackedAttention, PositionApplier

__all__ = ["QKV_BACKEND_IMPL", "VisionAttention", "VisionSdpaAttention"]

_TAKE_VIEWS = frozenset({"fa3", "fa4", "triton_attn", "amx_attn"})
# Arguments that change nothing in one process.
_IGNORED = frozenset(
    {
        "aux_stream",
        "prefix",
        "softmax_in_single_precision",
        "use_data_parallel",
        "use_dp_attention_reduce",
        "workspace_buffer",
    }
)
# Features that are missing here, each with the value that leaves it off.
_MISSING = {
    "dropout": 0,
    "num_dummy_heads": 0,
    "quant_config": None,
    "use_sink": False,
    "window_size": (-1, -1),
}


class _OwnBackend(nn.Module):
    _name: str | None

    def __init__(self, *, softmax_scale: float | None = None, **kwargs: Any) -> None:
        super().__init__()
        if kwargs.get("dropout"):
            raise ValueError("rl-attention has no dropout")
        self.softmax_scale = softmax_scale

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        bsz: int = 1,
        softmax_scale: float | None = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if attention_mask is not None:
            raise ValueError("attention_mask is not supported: drop the padding, pass cu_seqlens")
        bounds = _equal_bounds(bsz, len(q) // bsz, q.device) if cu_seqlens is None else cu_seqlens
        scale = self.softmax_scale if softmax_scale is None else softmax_scale
        return attention(q, k, v, bounds, causal=False, scale=scale, backend=self._name)


class VisionSdpaAttention(_OwnBackend):
    """Attention within each sample, not causal, on the SDPA back end."""

    _name = "sdpa"


class _VisionTritonAttention(_OwnBackend):
    _name = "triton"


QKV_BACKEND_IMPL: dict[str, Callable[..., nn.Module]] = {
    "sdpa": VisionSdpaAttention,
    "triton_attn": _VisionTritonAttention,
}


class VisionAttention(PackedAttention):
    """`PackedAttention`, not causal, with a back end from `QKV_BACKEND_IMPL`.

    Without `use_qkv_parallel`, `qkv_proj` writes `[q, k, v]` head by head.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        projection_size: int,
        use_qkv_parallel: bool,
        qkv_backend: str | None = None,
        flatten_batch: bool = False,
        num_kv_heads: int | None = None,
        qk_normalization: bool = False,
        qk_normalization_by_head_size: bool = False,
        customized_position_embedding_applier: PositionApplier | None = None,
        *,
        head_dim: int | None = None,
        softmax_scale: float | None = None,
        qkv_bias: bool = True,
        proj_bias: bool = True,
        layer_norm_eps: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        _check_extras(kwargs)
        if qk_normalization and qk_normalization_by_head_size:
            raise ValueError("choose one of qk_normalization and qk_normalization_by_head_size")
        named = qkv_backend is not None
        if qkv_backend is None:
            qkv_backend = "triton_attn" if torch.cuda.is_available() else "sdpa"
        if qkv_backend not in QKV_BACKEND_IMPL:
            raise ValueError(
                f"the back end {qkv_backend!r} has no implementation here. Choose from "
                f"{', '.join(QKV_BACKEND_IMPL)}, or register one with "
                f"rl_attention.compat.QKV_BACKEND_IMPL[{qkv_backend!r}] = YourBackendClass"
            )
        by_head: Literal["head"] | None = "head" if qk_normalization_by_head_size else None
        super().__init__(
            embed_dim,
            num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            causal=False,
            scale=softmax_scale,
            qkv_bias=qkv_bias,
            proj_bias=proj_bias,
            qk_norm="width" if qk_normalization else by_head,
            norm_eps=layer_norm_eps,
            position_applier=customized_position_embedding_applier,
        )
        check_count("projection_size", projection_size)
        if projection_size % num_heads:
            raise ValueError(
                f"projection_size {projection_size} does not divide into {num_heads} heads"
            )
        if not use_qkv_parallel and self.num_kv_heads != num_heads:
            raise ValueError("fewer key-value heads than query heads need use_qkv_parallel=True")
        self.use_qkv_parallel = use_qkv_parallel
        self.pass_strided_qkv = self.pass_strided_qkv and qkv_backend in _TAKE_VIEWS
        self.qkv_backend = QKV_BACKEND_IMPL[qkv_backend](
            head_dim=self.head_dim,
            num_heads=num_heads,
            num_kv_heads=self.num_kv_heads,
            flatten_batch=flatten_batch,
            softmax_scale=softmax_scale,
            **{"dropout": 0.0, **kwargs},
        )
        if not named and isinstance(self.qkv_backend, _OwnBackend):
            # Nobody asked for this one, so let each call take the best for its tensors.
            self.qkv_backend._name = None

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        position_embeddings: Any = None,
        rotary_pos_emb_cos: Tensor | None = None,
        rotary_pos_emb_sin: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """`x` is `[batch, tokens, embed_dim]`, and `cu_seqlens` counts through all its rows.

        Without `cu_seqlens` each row is a sample. Other keywords go to the back end.
        """
        if x.dim() == 2:
            x = x[None]
        if x.dim() != 3:
            raise ValueError(f"x must be [batch, tokens, embed_dim], not {list(x.shape)}")
        if rotary_pos_emb_cos is not None or rotary_pos_emb_sin is not None:
            if rotary_pos_emb_cos is None or rotary_pos_emb_sin is None:
                raise ValueError("rotary_pos_emb_cos and rotary_pos_emb_sin go together")
            if position_embeddings is None:
                position_embeddings = rotary_pos_emb_cos, rotary_pos_emb_sin
        batch, tokens, _ = x.shape
        if cu_seqlens is None:
            cu_seqlens = _equal_bounds(batch, tokens, x.device)
        q, k, v = self._project_in(x, position_embeddings)
        call = {"bsz": batch, "seq_len": tokens, "softmax_scale": self.scale, **kwargs}
        out = self.qkv_backend(q, k, v, cu_seqlens=cu_seqlens, **call)
        if out.shape != q.shape:
            raise ValueError(
                f"the back end must return [tokens, heads, head_dim] = {list(q.shape)}, "
                f"not {list(out.shape)}"
            )
        return self._project_out(out, x)

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        if self.use_qkv_parallel:
            return super()._split(qkv)
        return qkv.unflatten(1, (self.num_heads, 3, self.head_dim)).unbind(2)


def _equal_bounds(samples: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(samples + 1, dtype=torch.int32, device=device) * length


def _check_extras(extras: dict[str, Any]) -> None:
    for name, value in extras.items():
        if name in _MISSING:
            if value != _MISSING[name]:
                raise ValueError(f"{name}={value!r} is not supported; only {_MISSING[name]!r} is")
        elif name not in _IGNORED:
            raise TypeError(f"VisionAttention got an unexpected keyword argument {name!r}")
