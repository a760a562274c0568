"""The one function: check the call, fetch keys from other ranks, run a back end."""

import contextlib
import math
from numbers import Integral, Real

import torch
import torch.distributed as dist
from torch import Tensor

from ._backend import Backend
from ._exact import ExactAttention
from ._exchange import FetchKeys
from ._packing import Integers, Packing, from_every_rank
from ._plan import UNBOUNDED
from ._registry import select_backend

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Integers | Packing,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    positions: Integers | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str | Backend | None = None,
    exact_chunk: int | None = None,
) -> Tensor:
    """Attention within each sample of a packed batch; returns `[tokens, heads, head_dim]`.

    Args:
        q: `[tokens, heads, head_dim]`.
        k, v: `[tokens, groups, head_dim]`. Consecutive query heads share a group.
        cu_seqlens: The boundaries of this rank's tokens of each sample, or a `Packing`, which
            replaces `cu_seqlens`, `positions` and `group`.
        causal: Whether later positions are hidden.
        window: A token sees only positions less than this far from its own.
        scale: The factor on the scores; `head_dim ** -0.5` by default.
        positions: Each token's place in its sample, for context parallelism.
        group: The context-parallel ranks. All of them make the call and its backward pass, also
            those with no tokens.
        backend: "sdpa", "triton", "flash" or a `Backend`; by default the best one present.
        exact_chunk: Makes the bits of outputs and gradients independent of the layout, the other
            samples, the number of groups and the thread count. Samples may be cut between ranks
            only at multiples of it.
    """
    prepared = isinstance(cu_seqlens, Packing)
    if isinstance(cu_seqlens, Packing):
        packing = cu_seqlens
    else:
        packing = Packing(cu_seqlens, positions=positions, group=group)
    layout = packing._layout

    def check() -> dict[str, object]:
        if prepared and (positions is not None or group is not None):
            raise ValueError("a Packing already has its positions and group; do not pass them too")
        _check_tensors(q, k, v, packing.tokens)
        check_options(window, scale, exact_chunk)
        select_backend(q, backend, exact=exact_chunk is not None)
        sends_grads = k.requires_grad or v.requires_grad or (q.requires_grad and bool(exact_chunk))
        return {
            "heads": q.shape[1],
            "key-value groups": k.shape[1],
            "head_dim": q.shape[2],
            "dtype": str(q.dtype),
            "causal": bool(causal),
            "window": window,
            "scale": scale,
            "exact_chunk": exact_chunk,
            "whether gradients are needed": torch.is_grad_enabled() and sends_grads,
        }

    # Comparing calls makes the host wait, so only the first layer does it.
    if packing._ranks_agree:
        check()
    else:
        _check_agreement(from_every_rank(check, layout.group))
        packing._ranks_agree = True

    chosen = select_backend(q, backend, exact=exact_chunk is not None)
    before = UNBOUNDED if window is None else min(int(window) - 1, UNBOUNDED)
    after = 0 if causal else before
    factor = q.shape[2] ** -0.5 if scale is None else float(scale)
    if factor <= 0:
        # Fused kernels scale after masking, which turns a hidden -inf into NaN or +inf.
        q, factor = q * factor, 1.0
    q, k, v = (_laid_out_for(chosen, x) for x in (q, k, v))
    if exact_chunk is not None:
        chunk = int(exact_chunk)
        return ExactAttention.apply(q, k, v, layout, (before, after), factor, chunk, chosen)

    plan, exchange = layout.route(before, after, q.device)
    if exchange is not None:
        k, v = (_laid_out_for(chosen, x) for x in FetchKeys.apply(k, v, exchange))
    if not plan.spans:
        # Empty, but tied to k and v, so that this rank joins the backward exchange.
        return q + (k.sum() + v.sum()).to(q.dtype)
    return chosen(q, k, v, plan, factor).contiguous()


def report_fault(
    error: Exception,
    cu_seqlens: Integers | Packing,
    positions: Integers | None,
    group: dist.ProcessGroup | None,
) -> None:
    """Take the place of a call to `attention`, so that the other ranks raise and do not wait."""

    def fail() -> None:
        raise error

    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(cu_seqlens, Packing):
            cu_seqlens = Packing(cu_seqlens, positions=positions, group=group)
        if cu_seqlens._layout.group is not None and not cu_seqlens._ranks_agree:
            from_every_rank(fail, cu_seqlens._layout.group)


def _laid_out_for(backend: Backend, x: Tensor) -> Tensor:
    return x if backend.takes_strided and x.stride(-1) == 1 else x.contiguous()


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def check_heads(heads: int, groups: int) -> None:
    if not heads or not groups or heads % groups:
        raise ValueError(f"{heads} query heads do not divide into {groups} key-value heads")


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, tokens: int) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.dim() != 3 or not x.shape[2]:
            raise ValueError(f"{name} must be [tokens, heads, head_dim], not {list(x.shape)}")
        if len(x) != tokens:
            raise ValueError(
                f"cu_seqlens must end at the token count, but it ends at {tokens} and {name} has "
                f"{len(x)} tokens"
            )
    if k.shape != v.shape or k.shape[2] != q.shape[2]:
        raise ValueError(
            "k and v must have one shape, and the head_dim of q, but the shapes are "
            f"q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}"
        )
    check_heads(q.shape[1], k.shape[1])
    if q.dtype not in DTYPES or not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            "q, k and v must share one of float32, bfloat16, float16 and float64, but they are "
            f"{q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v are on different devices: {q.device}, {k.device}, {v.device}")


def check_options(window: int | None, scale: float | None, exact_chunk: int | None) -> None:
    for name, count in (("window", window), ("exact_chunk", exact_chunk)):
        if count is not None:
            check_count(name, count)
    if scale is not None and not isinstance(scale, Real):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")


def _check_agreement(calls: list[dict[str, object]]) -> None:
    for name in calls[0]:
        values = [call[name] for call in calls]
        if any(value != values[0] for value in values):
            raise ValueError(f"the context-parallel ranks disagree on {name}: {values}")
