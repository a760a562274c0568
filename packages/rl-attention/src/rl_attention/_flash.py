"""The FlashAttention 2 back end, through `flash_attn.flash_attn_varlen_func`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ._backend import Backend
from ._blocks import upload
from ._exchange import row_index
from ._plan import UNBOUNDED, Plan, Run, Span
from ._triton import is_ampere_or_later

MAX_HEAD_DIM = 256


@cache
def _varlen_func() -> Callable[..., Tensor] | None:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return None
    return flash_attn_varlen_func


class _Packed(NamedTuple):
    """Runs laid end to end, as FlashAttention wants them."""

    rows: Tensor | None  # None if they already lie so, from row 0
    bounds: Tensor
    tokens: int
    longest: int

    def take(self, x: Tensor) -> Tensor:
        if self.rows is not None:
            return x.index_select(0, self.rows)
        return x if len(x) == self.tokens else x[: self.tokens]


class _FlashCall(NamedTuple):
    queries: _Packed
    keys: _Packed
    window: tuple[int, int]


class FlashBackend(Backend):
    name = "flash"
    takes_strided = True

    def refusal(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        if _varlen_func() is None:
            return "the flash-attn package cannot be imported"
        if not is_ampere_or_later(device):
            return "it needs a GPU of sm80 or later"
        if dtype not in (torch.float16, torch.bfloat16) or head_dim > MAX_HEAD_DIM:
            return f"it takes bfloat16 or float16, and a head_dim up to {MAX_HEAD_DIM}"
        return None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        varlen = _varlen_func()
        if varlen is None:
            raise ImportError("the flash back end needs the flash-attn package")
        calls, order = plan.memo(("flash", q.device), lambda: _schedule(plan, q.device))
        outs = [
            varlen(
                queries.take(q),
                keys.take(k),
                keys.take(v),
                cu_seqlens_q=queries.bounds,
                cu_seqlens_k=keys.bounds,
                max_seqlen_q=queries.longest,
                max_seqlen_k=keys.longest,
                softmax_scale=scale,
                causal=plan.after == 0,
                window_size=window,
            )
            for queries, keys, window in calls
        ]
        return outs[0] if order is None else torch.cat(outs).index_select(0, order)


def _pack(runs: Sequence[Run], device: torch.device) -> _Packed:
    bounds = [0, *accumulate(run.length for run in runs)]
    in_place = [run.row for run in runs] == bounds[:-1]
    return _Packed(
        None if in_place else row_index(runs, device),
        upload(bounds, device),
        bounds[-1],
        max(run.length for run in runs),
    )


def _schedule(plan: Plan, device: torch.device) -> tuple[list[_FlashCall], Tensor | None]:
    """The calls to make and, if there are several, the order that restores the rows.

    FlashAttention lines a span's last query up with its last key. Under context parallelism a
    window that looks ahead has keys beyond that query, so it is moved back by their number.
    """
    by_window: dict[tuple[int, int], list[Span]] = defaultdict(list)
    for span in plan.spans:
        beyond = span.keys.stop - span.queries.stop
        windowed = plan.before < UNBOUNDED
        by_window[(plan.before + beyond, plan.after - beyond) if windowed else (-1, -1)].append(
            span
        )
    calls = [
        _FlashCall(
            _pack([s.queries for s in spans], device), _pack([s.keys for s in spans], device), w
        )
        for w, spans in by_window.items()
    ]
    if len(calls) == 1:
        return calls, None
    computed = row_index((span.queries for spans in by_window.values() for span in spans), device)
    return calls, computed.argsort()
