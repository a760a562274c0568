"""Exact mode across ranks: every sum is finished on the rank that owns its result.

A query's owner fetches keys, as always. A key's owner fetches queries instead of receiving partial
gradients, whose grouping would depend on the layout. Both messages are linear in the tokens.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backend import ExactBackend, Queries, Side
from ._exchange import Exchange
from ._packing import Packing
from ._plan import Plan, Span


class ExactAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        packing: Packing,
        reach: tuple[int, int],
        scale: float,
        chunk: int,
        backend: ExactBackend,
    ) -> Tensor:
        plan, exchange = packing._route(*reach, chunk, q.device)
        seen_k, seen_v = (k, v) if exchange is None else exchange.fetch(k, v)
        out, lse = backend.exact_forward(q, seen_k, seen_v, plan, scale, chunk)
        ctx.save_for_backward(q, k, v, seen_k, seen_v, out, lse)
        ctx.settings = packing, plan, scale, chunk, backend
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, seen_k, seen_v, out, lse = ctx.saved_tensors
        packing, plan, scale, chunk, backend = ctx.settings
        queries = Queries(q, out, d_out.contiguous(), lse)
        own_queries = own_keys = Side(queries, seen_k, seen_v, plan)
        # A key is seen from as far after it as a query looks before itself.
        mirror, exchange = packing._route(plan.after, plan.before, chunk, q.device)
        if exchange is not None:
            key_plan = mirror.memo("transposed", lambda: _transpose(mirror))
            own_keys = Side(_fetch_queries(exchange, queries), k, v, key_plan)
        grads = backend.exact_backward(own_queries, own_keys, scale, chunk)
        return *grads, None, None, None, None, None


def _transpose(plan: Plan) -> Plan:
    spans = tuple(Span(span.keys, span.queries) for span in plan.spans)
    return Plan(spans, plan.after, plan.before)


def _fetch_queries(exchange: Exchange, queries: Queries) -> Queries:
    q, out, d_out = exchange.fetch(queries.q, queries.out, queries.d_out)
    return Queries(q, out, d_out, *exchange.fetch(queries.lse))
