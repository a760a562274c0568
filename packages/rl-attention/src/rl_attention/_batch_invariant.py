"""The batch-invariant back ends, whose kernels order every sum by position, and their autograd."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backend import Backend, SavedQueries
from ._eager import never_compiled
from ._pairing import Pairing
from ._placement import Route
from ._plan import Plan


@cache
def _imported(module: str) -> Any:
    return import_module(module, __package__)


class BatchInvariantBackend(Backend):
    """A token's output depends on its query and the keys that it sees, not on where they are.

    Only such a back end has exact mode, trees, the KV cache, sinks and values of their own width.
    """

    takes_strided = True
    #: Has `forward`, `backward` and `prepare_step`, which gives a function that stores new keys in
    #: a cache and attends, for tensors laid out as the ones given. Importing a compiler is slow,
    #: so it waits for a call.
    module: str
    #: Whether its kernels are told `paired` outside exact mode. The gradients' bits then depend on
    #: the processor.
    takes_pairs = False

    @property
    def kernels(self) -> Any:
        return _imported(self.module)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        pairing = plan.memo(("pairing", q.device), lambda: Pairing.of(plan, q.device))
        return BatchInvariantAttention.apply(q, k, v, None, self, Route(pairing, None), None, scale)


class BatchInvariantAttention(torch.autograd.Function):
    """Fetches the keys along `route`, and attends.

    By default each rank sends back its share of a key's gradient. With a `mirror`, which is exact
    mode, the key's owner fetches the queries that see it and computes the whole sum by itself.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        backend: BatchInvariantBackend,
        route: Route,
        mirror: Callable[[], Route] | None,
        scale: float,
    ) -> Tensor:
        pairing, exchange = route
        seen = (k, v) if exchange is None else exchange.fetch(k, v)
        for_backward = any(ctx.needs_input_grad)
        ctx.options = {"paired": True} if backend.takes_pairs and mirror is None else {}
        out, stats = backend.kernels.forward(
            q, *seen, sinks, pairing, scale, for_backward, **ctx.options
        )
        # In exact mode this rank works out its own keys' gradients, so it keeps those keys too.
        own = (k, v) if exchange is not None and mirror is not None else ()
        ctx.save_for_backward(q, out, stats, sinks, *seen, *own)
        ctx.settings = backend, route, mirror, scale
        return out

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, out, stats, sinks, k, v, *own = ctx.saved_tensors
        backend, (pairing, exchange), mirror, scale = ctx.settings
        queries = SavedQueries(
            q, out, d_out if d_out.stride(-1) == 1 else d_out.contiguous(), stats
        )
        of_q = ctx.needs_input_grad[0]
        of_kv = any(ctx.needs_input_grad[1:3])
        backward = backend.kernels.backward
        sinks = sinks if ctx.needs_input_grad[3] else None
        dq, dk, dv, d_sinks = backward(
            queries, k, v, pairing, scale, of_q, of_kv and not own, sinks, **ctx.options
        )
        if of_kv and own:
            # Adding up the ranks' shares would round differently for each way of cutting a sample.
            pairing, exchange = mirror()
            fetched = SavedQueries(*exchange.fetch(*queries[:3]), *exchange.fetch(stats))
            _, dk, dv, _ = backward(fetched, *own, pairing, scale, False, True)
        elif of_kv and exchange is not None:
            dk, dv = exchange.sum_back(dk, dv)
        return dq, dk, dv, d_sinks, None, None, None, None
