"""The FlashAttention 2 back ends: the copy inside torch, and the flash-attn package."""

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
Window = tuple[int, int]  # how far back and ahead a query sees
_NO_WINDOW = (-1, -1)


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
    window: Window


class FlashBackend(Backend):
    name = "flash"
    takes_strided = True

    def refusal(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        if absence := self._absence(head_dim):
            return absence
        if not is_ampere_or_later(device):
            return "it needs a GPU of sm80 or later"
        if dtype not in (torch.float16, torch.bfloat16) or head_dim > MAX_HEAD_DIM:
            return f"it takes bfloat16 or float16, and a head_dim up to {MAX_HEAD_DIM}"
        return None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> Tensor:
        calls, order = plan.memo(("flash", q.device), lambda: _schedule(plan, q.device))
        outs = []
        for queries, keys, window in calls:
            tensors = queries.take(q), keys.take(k), keys.take(v), queries.bounds, keys.bounds
            arguments = *tensors, queries.longest, keys.longest
            outs.append(self._attend(arguments, scale, plan.after == 0, window))
        return outs[0] if order is None else torch.cat(outs).index_select(0, order)

    def _absence(self, head_dim: int) -> str | None:
        return None if _varlen_func() else "the flash-attn package cannot be imported"

    def _attend(self, arguments: tuple, scale: float, causal: bool, window: Window) -> Tensor:
        varlen = _varlen_func()
        if varlen is None:
            raise ImportError("the flash back end needs the flash-attn package")
        return varlen(*arguments, softmax_scale=scale, causal=causal, window_size=window)


class VarlenBackend(FlashBackend):
    """The operator behind torch's `varlen_attn`, which in torch 2.10 takes no scale or window."""

    name = "varlen"

    def _absence(self, head_dim: int) -> str | None:
        if not torch.backends.cuda.is_flash_attention_available():
            return "this torch was built without FlashAttention"
        return "it takes a head_dim that is a multiple of 8" if head_dim % 8 else None

    def _attend(self, arguments: tuple, scale: float, causal: bool, window: Window) -> Tensor:
        left, right = (None, None) if window == _NO_WINDOW else window
        options = {"scale": scale, "window_size_left": left, "window_size_right": right}
        # No dropout, and no copy of the weights.
        return torch.ops.aten._flash_attention_forward(*arguments, 0.0, causal, False, **options)[0]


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
    by_window: dict[Window, list[Span]] = defaultdict(list)
    for span in plan.spans:
        beyond = span.keys.stop - span.queries.stop
        window = plan.before + beyond, plan.after - beyond
        by_window[window if plan.before < UNBOUNDED else _NO_WINDOW].append(span)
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
