"""From tensors to the kernels' jobs."""

from functools import cache
from types import ModuleType
from typing import Any

import numba
import torch
from torch import Tensor

from .._backend import Queries
from .._blocks import Blocks, Work
from . import backward as backward_kernel
from . import forward as forward_kernel
from .job import ABSENT, cached, compiled, describe, run
from .simd import LANES, copy_bytes, int64s
from .tiles import TILE

# A task copies each key that it sees, which this many query rows repay. Their scores fit in L2.
TASK_ROWS = 192
# Fewer multiply-adds than this do not repay waking a thread.
_WORK_OF_A_THREAD = 1 << 17


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _blocks(work: Work, q: Tensor, k: Tensor) -> Blocks:
    return work.blocks(max(1, TASK_ROWS * k.shape[1] // q.shape[1]))


def _launch(
    module: ModuleType,
    blocks: Blocks,
    scale: float,
    stats: Tensor | None,
    progress: Tensor | None,
    *tensors: Tensor | None,
) -> None:
    q, k = tensors[:2]
    if q is None or k is None or not blocks.count:
        return
    (tokens, heads, head_dim), groups, wide = q.shape, k.shape[1], _wide(q)
    members, width = heads // groups, -(-head_dim // LANES) * LANES
    rows = -(-blocks.most_queries * members // LANES) * LANES
    worthwhile = 1 + tokens * heads * blocks.most_keys * width // _WORK_OF_A_THREAD
    workers = min(torch.get_num_threads(), blocks.count * groups, worthwhile)
    floats = module.scratch_floats(rows, width, blocks.most_keys + -blocks.most_keys % LANES)
    size = 8 * (TILE + 3 * rows) + wide.itemsize * floats
    scratch = q.new_empty(workers * size, dtype=torch.uint8)
    addresses = [0 if x is None else x.data_ptr() for x in (blocks.key_rows, stats, progress)]
    fields = [field for x in tensors for field in (ABSENT if x is None else describe(x))]
    run(
        compiled(module.kernel, wide), workers, scratch.data_ptr(), size, scale,
        blocks.queries.data_ptr(), blocks.count, blocks.table.data_ptr(), blocks.page_size,
        addresses[0], blocks.before, blocks.after, groups, members, head_dim, width, rows,
        *addresses[1:], *fields,
    )  # fmt: skip


def forward(
    q: Tensor, k: Tensor, v: Tensor, work: Work, scale: float, for_backward: bool
) -> tuple[Tensor, Tensor | None]:
    out = q.new_empty(q.shape)
    # Each row's largest score, and 1 over its denominator.
    stats = q.new_empty((*q.shape[:2], 2), dtype=_wide(q)) if for_backward else None
    _launch(forward_kernel, _blocks(work, q, k), scale, stats, None, q, k, v, out, *[None] * 4)
    return out, stats


def backward(
    queries: Queries, k: Tensor, v: Tensor, work: Work, scale: float, of_q: bool, of_kv: bool
) -> tuple[Tensor | None, ...]:
    q, out, d_out, stats = queries
    blocks = _blocks(work, q, k)
    dq = q.new_empty(q.shape) if of_q else None
    dk, dv = (k.new_zeros(k.shape, dtype=_wide(k)) if of_kv else None for _ in range(2))
    progress = q.new_zeros(blocks.count * k.shape[1], dtype=torch.int64)
    tensors = q, k, v, out, d_out, dq, dk, dv
    _launch(backward_kernel, blocks, scale, stats.contiguous(), progress, *tensors)
    return dq, *(None if x is None else x.to(k.dtype) for x in (dk, dv))


def store(target: Tensor, slots: Tensor, source: Tensor) -> None:
    """`target[slots] = source`, several times as fast."""
    tokens, heads, head_dim = source.shape
    sizes = tokens, heads, head_dim * source.element_size()
    _compiled_store()(*describe(target)[:3], *describe(source)[:3], slots.data_ptr(), *sizes)


def _store(
    target: int, target_token: int, target_head: int,
    source: int, source_token: int, source_head: int,
    slots: int, tokens: int, heads: int, size: int,
) -> None:  # fmt: skip
    for token in range(tokens):
        for head in range(heads):
            place = target + int64s(slots)[token] * target_token + head * target_head
            copy_bytes(place, source + token * source_token + head * source_head, size)


@cache
def _compiled_store() -> Any:
    return cached(numba.njit, numba.void(*[numba.int64] * 10), _store)
