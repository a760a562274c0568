"""`attention`: check the call, fetch keys from other ranks, and run a back end."""

import contextlib
from functools import partial
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from ._backend import Backend
from ._batch_invariant import BatchInvariantAttention, BatchInvariantBackend
from ._checks import (
    check_options,
    check_sinks,
    check_tensors,
    positive_scale,
    reach_of,
    sinks_by_row,
)
from ._eager import never_compiled
from ._exchange import FetchKeys
from ._packing import Integers, Packing, from_every_rank
from ._registry import select_backend

# Groups whose ranks have compared a call before. Weak, so that a destroyed group is freed.
_compared: WeakSet[dist.ProcessGroup | None] = WeakSet()


@never_compiled
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Integers | Packing,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    positions: Integers | None = None,
    group: dist.ProcessGroup | None = None,
    backend: str | Backend | None = None,
    exact_chunk: int | None = None,
) -> Tensor:
    """Attention within each sample of a packed batch; returns `[tokens, heads, value_dim]`.

    Args:
        q: `[tokens, heads, head_dim]`.
        k: `[tokens, groups, head_dim]`. Consecutive query heads share a group.
        v: `[tokens, groups, value_dim]`.
        cu_seqlens: The boundaries of this rank's tokens of each sample, or a `Packing`, which
            replaces `cu_seqlens`, `positions` and `group`, and may describe prefix trees.
        causal: Whether later positions are hidden.
        window: A token sees only positions less than this far from its own; in a tree, depths.
        scale: The factor on the scores; `head_dim ** -0.5` by default.
        sinks: `[heads]` logits that join the softmax's denominator, unscaled, and have no value.
            As `[tokens, heads]` they get each token's gradient apart, and it is batch-invariant.
        positions: Each token's place in its sample, for context parallelism.
        group: The context-parallel ranks. All of them make the call and its backward pass, also
            those with no tokens.
        backend: A name, such as "triton" or "varlen", or a `Backend`; by default the best present.
        exact_chunk: Makes outputs and gradients batch-invariant: their bits do not depend on the
            layout, the other samples, the number of groups or the thread count. Samples may be cut
            between ranks only at multiples of it.
    """
    prepared = isinstance(cu_seqlens, Packing)
    if isinstance(cu_seqlens, Packing):
        packing = cu_seqlens
    else:
        packing = Packing(cu_seqlens, positions=positions, group=group)
    placement = packing._placement

    def needs_own_kernels() -> bool:
        """Only our own, batch-invariant kernels have any of these."""
        is_plain = sinks is None and v.shape[2] == q.shape[2]
        return exact_chunk is not None or placement.has_trees or not is_plain

    def check() -> dict[str, object]:
        if prepared and (positions is not None or group is not None):
            raise ValueError("a Packing already has its positions and group; do not pass them too")
        if not causal and placement.has_trees:
            raise ValueError("attention over trees is causal: a token sees its ancestors")
        check_tensors(
            q, k, v, packing.tokens, "cu_seqlens must end at the token count, but it ends at"
        )
        check_options(window, scale, exact_chunk)
        check_sinks(sinks, q)
        select_backend(max(q, v, key=_head_width), backend, exact=needs_own_kernels())
        # A rank that needed no gradient would skip the backward exchange, and hang the others.
        sends_grads = k.requires_grad or v.requires_grad
        return {
            "heads": q.shape[1],
            "key-value groups": k.shape[1],
            "head_dim": q.shape[2],
            "value_dim": v.shape[2],
            "whether there are sinks": sinks is not None,
            "dtype": str(q.dtype),
            "causal": bool(causal),
            "window": window,
            "scale": scale,
            "exact_chunk": exact_chunk,
            "whether gradients are needed": torch.is_grad_enabled() and sends_grads,
        }

    if _compares_ranks(packing, prepared):
        _check_agreement(from_every_rank(check, placement.group))
        packing._ranks_agree = True
        _compared.add(placement.group)
    else:
        check()

    chosen = select_backend(q, backend, exact=needs_own_kernels())
    before = reach_of(window)
    after = 0 if causal else before
    q, factor = positive_scale(q, scale)
    q, k, v = (_laid_out_for(chosen, x) for x in (q, k, v))
    mirror = None
    if exact_chunk is not None:
        placement.check_cuts(int(exact_chunk))
        # Only the backward pass needs this route, so a scoring pass never builds it.
        mirror = partial(placement.route, before, after, q.device, mirrored=True)
    route = placement.route(before, after, q.device)
    if isinstance(chosen, BatchInvariantBackend):
        by_row = sinks_by_row(sinks, q)
        return BatchInvariantAttention.apply(q, k, v, by_row, chosen, route, mirror, factor)

    plan = route.pairing.plan
    exchange = route.exchange
    if exchange is not None:
        k, v = (_laid_out_for(chosen, x) for x in FetchKeys.apply(k, v, exchange))
    if not plan.spans:
        # Empty, but tied to k and v, so that this rank joins the backward exchange.
        return q + (k.sum() + v.sum()).to(q.dtype)
    return chosen(q, k, v, plan, factor).contiguous()


def _compares_ranks(packing: Packing, prepared: bool) -> bool:
    """Whether this call should check that all ranks passed the same options.

    That makes the host wait, so only a `Packing`'s first call does it. Under NCCL it would wait
    for the GPU too, so there a prepared `Packing` leaves it to the group's first call.
    """
    group = packing._placement.group
    if group is None or packing._ranks_agree:
        return False
    return not (prepared and group in _compared and dist.get_backend(group) == "nccl")


def report_fault(
    error: Exception,
    cu_seqlens: Integers | Packing,
    positions: Integers | None,
    group: dist.ProcessGroup | None,
) -> None:
    """Take the place of a call to `attention`, so that the other ranks raise and do not wait."""

    def fail() -> None:
        raise error

    # The caller raises the original error, which says more than the shared one.
    with contextlib.suppress(TypeError, ValueError):
        prepared = isinstance(cu_seqlens, Packing)
        if not isinstance(cu_seqlens, Packing):
            cu_seqlens = Packing(cu_seqlens, positions=positions, group=group)
        if _compares_ranks(cu_seqlens, prepared):
            from_every_rank(fail, cu_seqlens._placement.group)


def _head_width(x: Tensor) -> int:
    return x.shape[2]


def _laid_out_for(backend: Backend, x: Tensor) -> Tensor:
    return x if backend.takes_strided and x.stride(-1) == 1 else x.contiguous()


def _check_agreement(calls: list[dict[str, object]]) -> None:
    for name in calls[0]:
        values = [call[name] for call in calls]
        if any(value != values[0] for value in values):
            raise ValueError(f"the context-parallel ranks disagree on {name}: {values}")
