"""Exact mode: the forward pass fetches keys as always; the back end orders the backward's sums."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backend import ExactBackend, Queries, Side
from ._layout import Layout


class ExactAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Layout,
        reach: tuple[int, int],
        scale: float,
        chunk: int,
        backend: ExactBackend,
    ) -> Tensor:
        layout.check_cuts(chunk)
        plan, exchange = layout.route(*reach, q.device)
        seen_k, seen_v = (k, v) if exchange is None else exchange.fetch(k, v)
        out, lse = backend.exact_forward(q, seen_k, seen_v, plan, scale, chunk)
        ctx.save_for_backward(q, k, v, seen_k, seen_v, out, lse)
        ctx.settings = layout, plan, scale, chunk, backend
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, seen_k, seen_v, out, lse = ctx.saved_tensors
        layout, plan, scale, chunk, backend = ctx.settings
        side = Side(Queries(q, out, d_out.contiguous(), lse), seen_k, seen_v, plan)
        return *backend.exact_backward(side, k, v, layout, scale, chunk), *[None] * 5
