"""The Triton back end: job tables and launches."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backend import ExactBackend, Queries, Side
from ._layout import Layout
from ._plan import Plan, Run, Span

MAX_HEAD_DIM = 256
DELTA_ROWS = 32


@cache
def _kernels() -> ModuleType:
    # Importing Triton is slow, and settles whether it compiles or interprets.
    return import_module("._triton_kernels", __package__)


class TritonBackend(ExactBackend):
    name = "triton"
    takes_strided = True

    def refusal(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        if dtype == torch.float64 or head_dim > MAX_HEAD_DIM:
            return f"it takes float32, bfloat16 or float16, and a head_dim up to {MAX_HEAD_DIM}"
        try:
            interpreted = _kernels().INTERPRETED
        except ImportError as error:
            return f"Triton cannot be imported ({error})"
        if not interpreted and not is_ampere_or_later(device):
            return "it needs a GPU of sm80 or later, or TRITON_INTERPRET=1 before Triton's import"
        return None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        return _TritonAttention.apply(q, k, v, plan, scale)

    # The kernels' blocks already sit at fixed positions, whatever the chunk.

    def exact_forward(
        self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, chunk: int
    ) -> tuple[Tensor, Tensor]:
        return _forward(q, k, v, plan, scale)

    def exact_backward(
        self, side: Side, k: Tensor, v: Tensor, layout: Layout, scale: float, chunk: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        # A key's owner fetches the queries that see it, and finishes the key's sum by itself.
        # A key is seen from as far after it as a query looks before itself.
        mirror, exchange = layout.route(side.plan.after, side.plan.before, k.device)
        if exchange is None:
            return _backward(side, side, scale)
        q, out, d_out, lse = side.queries
        fetched = Queries(*exchange.fetch(q, out, d_out), *exchange.fetch(lse))
        plan = mirror.memo("transposed", lambda: _transpose(mirror))
        return _backward(side, Side(fetched, k, v, plan), scale)


def _transpose(plan: Plan) -> Plan:
    spans = tuple(Span(span.keys, span.queries) for span in plan.spans)
    return Plan(spans, plan.after, plan.before)


def is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def launch_options(kernel: str, dtype: torch.dtype, head_dim: int) -> dict[str, int]:
    """Block sizes that fit in registers, and in the 99 KiB of shared memory of a small sm8x GPU."""
    width = max(16, 1 << (head_dim - 1).bit_length())
    shape = {"HEAD_DIM": head_dim, "BLOCK_D": width}
    if kernel == "row_dots":
        return {**shape, "OWN": DELTA_ROWS, "num_warps": 4}
    if dtype == torch.float32:
        own, step, warps = (32, 32, 8) if width <= 64 else (16, 16, 4)
    elif width > 128:
        own, step, warps = (64, 32, 8) if kernel == "forward" else (32, 16, 8)
    elif kernel == "forward":
        own, step, warps = 128, 64, 8
    else:
        own, step, warps = 64, 32, 4 if width <= 64 else 8
    return {**shape, "OWN": own, "STEP": step, "num_warps": warps, "num_stages": 2}


def _job_table(pairs: Iterable[tuple[Run, Run]], block: int, device: torch.device) -> Tensor:
    """A line for each block of each pair's first run, as the kernels' `_read_job` expects it."""
    jobs = [
        (first, own.start, own.stop, own.row - own.start, far.start, far.stop, far.row - far.start)
        for own, far in pairs
        for first in range(own.start // block * block, own.stop, block)
    ]
    return torch.tensor(jobs, dtype=torch.int32, device=device)


def _query_jobs(plan: Plan, block: int, device: torch.device) -> Tensor:
    # Late queries see the most keys, and long jobs should start first.
    return plan.memo(
        ("triton queries", block, device), lambda: _job_table(plan.spans, block, device).flip(0)
    )


def _key_jobs(plan: Plan, block: int, device: torch.device) -> list[Tensor]:
    """A table for each launch. Spans that share keys go to different launches."""

    def build() -> list[Tensor]:
        launches: list[list[tuple[Run, Run]]] = []
        for queries, keys in sorted(plan.spans, key=lambda span: span.keys.row):
            free = next((pairs for pairs in launches if pairs[-1][0].rows.stop <= keys.row), None)
            if free is None:
                launches.append([(keys, queries)])
            else:
                free.append((keys, queries))
        return [_job_table(pairs, block, device) for pairs in launches]

    return plan.memo(("triton keys", block, device), build)


def _launch(kernel: str, programs: int, *args: Any, **options: int) -> None:
    if programs:
        with torch.cuda.device_of(args[0]):
            getattr(_kernels(), kernel)[(programs,)](*args, **options)


def _strides(*tensors: Tensor) -> list[int]:
    return [stride for tensor in tensors for stride in tensor.stride()[:2]]


def _settings(q: Tensor, k: Tensor, plan: Plan, scale: float) -> tuple[float, ...]:
    return q.shape[1], q.shape[1] // k.shape[1], plan.before, plan.after, scale


def _forward(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    options = launch_options("forward", q.dtype, q.shape[2])
    jobs = _query_jobs(plan, options["OWN"], q.device)
    args = q, k, v, out, lse, *_strides(q, k, v), *_settings(q, k, plan, scale)
    _launch("forward", len(jobs) * q.shape[1], jobs, *args, **options)
    return out, lse


def _row_dots(queries: Queries) -> Tensor:
    _, out, d_out, lse = queries
    tokens, heads, head_dim = out.shape
    delta = lse.new_empty(lse.shape)
    args = out, d_out, delta, *_strides(out, d_out), heads, tokens
    options = launch_options("row_dots", out.dtype, head_dim)
    _launch("row_dots", -(-tokens // DELTA_ROWS) * heads, *args, **options)
    return delta


def _grad_args(side: Side, delta: Tensor, grads: list[Tensor], scale: float) -> tuple[Any, ...]:
    (q, _, d_out, lse), k, v, plan = side
    tensors = q, k, v, d_out, lse.contiguous(), delta, *grads
    return *tensors, *_strides(q, k, v, d_out), *_settings(q, k, plan, scale)


def _backward(own_queries: Side, own_keys: Side, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    q, k = own_queries.queries.q, own_keys.k
    delta = _row_dots(own_queries.queries)
    dq = q.new_empty(q.shape)
    options = launch_options("query_grads", q.dtype, q.shape[2])
    jobs = _query_jobs(own_queries.plan, options["OWN"], q.device)
    args = _grad_args(own_queries, delta, [dq], scale)
    _launch("query_grads", len(jobs) * q.shape[1], jobs, *args, **options)

    if own_keys is not own_queries:
        delta = _row_dots(own_keys.queries)
    options = launch_options("key_grads", q.dtype, q.shape[2])
    launches = _key_jobs(own_keys.plan, options["OWN"], q.device)
    shared = len(launches) > 1
    dk, dv = (
        k.new_zeros(k.shape, dtype=torch.float32) if shared else k.new_empty(k.shape)
        for _ in range(2)
    )
    args = _grad_args(own_keys, delta, [dk, dv], scale)
    for jobs in launches:
        _launch("key_grads", len(jobs) * k.shape[1], jobs, *args, **options, ADD=shared)
    return dq, dk.to(k.dtype), dv.to(k.dtype)


class _TritonAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        out, lse = _forward(q, k, v, plan, scale)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.plan, ctx.scale = plan, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        side = Side(Queries(q, out, d_out.contiguous(), lse), k, v, ctx.plan)
        return *_backward(side, side, ctx.scale), None, None
