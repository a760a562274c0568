"""From tensors to the kernels' launches."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._backend import SavedQueries
from .._blocks import BlockSource, QueryBlocks
from .._order import LANES, PART
from .._pairing import Pairing
from . import kernels, split
from .tiles import INTERPRETED

__all__ = ["INTERPRETED", "backward", "forward", "prepare_step"]

# Decoding shares out the keys where it would have at most this many programs, which is about twice
# what a large GPU runs at once. It then starts about twice as many.
_FEW_PROGRAMS = 512
_MOST_SPLIT_BYTES = 256 << 20  # of the parts' sums
_FEW_QUERIES = 16  # in a block


@cache
def generation(device: torch.device) -> int:
    """8 for Ampere, 9 for Hopper, and so on. The interpreter counts as Ampere."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 8


@cache
def launch_options(
    kernel: str, dtype: torch.dtype, head_dim: int, value_dim: int, generation: int
) -> dict[str, int]:
    """Block sizes that fit in the registers and the shared memory of that generation's GPUs.

    They must not depend on the batch, since a row's bits may depend on them.
    """
    key_width, value_width = (max(16, 1 << (x - 1).bit_length()) for x in (head_dim, value_dim))
    width = max(key_width, value_width)
    # Left to itself, the compiler may fuse a product and a sum in one variant and not in another.
    common = {"enable_fp_fusion": False}
    if kernel == "row_dots":
        return {**common, "DIM": value_dim, "WIDTH": value_width, "OWN": 32, "num_warps": 4}
    sizes = {"DIM": head_dim, "WIDTH": key_width, "V_DIM": value_dim, "V_WIDTH": value_width}
    if width > 256:
        return {**common, **sizes, "OWN": 16, "STEP": LANES, "num_warps": 8, "num_stages": 1}
    if dtype == torch.float32:
        own, step, warps = (32 if width <= 64 else 16), LANES, 4
    elif width > 128:
        own, step, warps = (64, 32, 8) if kernel == "forward" else (32, 16, 8)
    elif kernel == "forward":
        own, step, warps = 64, 64, 4
    elif generation in (9, 10):  # the others have as little as 99 KiB of shared memory
        # Their tensor cores give 64 rows to four warps. Eight warps on 64 rows would have to
        # hand each step's weights to each other through shared memory.
        own, step, warps = 128, 64 if kernel == "query_grads" else 32, 8
    else:
        own, step, warps = 64, 32, 4 if width <= 64 else 8
    return {**common, **sizes, "OWN": own, "STEP": step, "num_warps": warps, "num_stages": 2}


def _options_for(kernel: str, q: Tensor, v: Tensor) -> dict[str, int]:
    return launch_options(kernel, q.dtype, q.shape[2], v.shape[2], generation(q.device))


def _launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: int) -> None:
    if grid[0]:
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **options)


def _strides(*tensors: Tensor | None) -> list[int]:
    return [stride for x in tensors for stride in ((0, 0) if x is None else x.stride()[:2])]


class _QueryPrograms:
    """A program for each block of queries and each few heads of a group, with `tiles`' sizes."""

    def __init__(
        self, tiles: str, q: Tensor, k: Tensor, v: Tensor, work: BlockSource, scale: float
    ) -> None:
        self.options = _options_for(tiles, q, v)
        own = self.options["OWN"]
        heads = q.shape[1]
        members = heads // k.shape[1]
        # The most heads of a group that fit in one program and divide the group evenly.
        together = next(n for n in range(min(members, own), 0, -1) if members % n == 0)
        self.blocks: QueryBlocks = work.blocks(own // together)
        self.count = self.blocks.count * (heads // together)
        self._numbers = heads, members, together, self.blocks.before, self.blocks.after, scale

    def launch(self, kernel: Any, strided: list[Any], *others: Any, workers: int = 1) -> None:
        blocks = self.blocks
        _launch(
            kernel, (self.count, workers), blocks.queries, blocks.table, blocks.key_rows, *strided,
            *others, *_strides(*strided), *self._numbers, PAGE=blocks.page_size, **self.options,
        )  # fmt: skip


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    work: BlockSource,
    scale: float,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None]:
    out = q.new_empty(*q.shape[:2], v.shape[2])
    stats = q.new_empty((*q.shape[:2], 2), dtype=torch.float32) if for_backward else None
    kernel = kernels.forward_float32 if q.dtype == torch.float32 else kernels.forward
    _QueryPrograms("forward", q, k, v, work, scale).launch(kernel, [q, k, v, sinks], out, stats)
    return out, stats


def decode(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, work: BlockSource, scale: float
) -> Tensor:
    """`forward`'s bits. A few queries' keys are shared out, so as to keep the whole GPU busy."""
    programs = _QueryPrograms("forward", q, k, v, work, scale)
    blocks = programs.blocks
    tokens, heads, _ = q.shape
    room = blocks.most_keys // PART + 2  # a window may begin and end inside a part
    is_too_large = 4 * tokens * heads * room * v.shape[2] > _MOST_SPLIT_BYTES
    if blocks.most_keys <= PART or not 0 < programs.count <= _FEW_PROGRAMS or is_too_large:
        return forward(q, k, v, sinks, work, scale, False)[0]

    workers = min(room, 2 * _FEW_PROGRAMS // programs.count)
    outs = q.new_empty(tokens, heads, room, v.shape[2], dtype=torch.float32)
    if q.dtype == torch.float32:
        totals = outs.new_empty(tokens, heads, room, LANES)
        peaks = outs.new_full((tokens, heads), -torch.inf)
        programs.launch(split.split_peaks, [q, k, v, sinks], peaks, workers=workers)
    else:
        totals = outs.new_empty(tokens, heads, room)
        peaks = torch.empty_like(totals)
    programs.launch(split.split_sums, [q, k, v], peaks, totals, outs, room, workers=workers)
    out = q.new_empty(tokens, heads, v.shape[2])
    options = {x: programs.options[x] for x in ("V_DIM", "V_WIDTH", "enable_fp_fusion")}
    # Two sizes, as each is compiled by itself.
    own = _FEW_QUERIES if blocks.most_queries <= _FEW_QUERIES else programs.options["OWN"]
    _launch(
        split.join_parts, (blocks.count * heads,), blocks.queries, blocks.table, sinks, peaks,
        totals, outs, room, out, *_strides(sinks), heads, blocks.before, blocks.after, scale,
        OWN=own, num_warps=programs.options["num_warps"], **options,
    )  # fmt: skip
    return out


def backward(
    queries: SavedQueries,
    k: Tensor,
    v: Tensor,
    work: Pairing,
    scale: float,
    of_q: bool,
    of_kv: bool,
    sinks: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    q, out, d_out, stats = queries
    tokens, heads, _ = q.shape
    groups = k.shape[1]
    stats = stats.contiguous()
    delta = stats.new_empty(tokens, heads)
    d_sinks = None if sinks is None else stats.new_empty(sinks.shape)
    options = _options_for("row_dots", q, v)
    strides = _strides(out, d_out, sinks)
    args = out, d_out, sinks, stats, delta, d_sinks, *strides, heads, tokens, scale
    _launch(kernels.row_dots, (-(-tokens // options["OWN"]) * heads,), *args, **options)

    dq = dk = dv = None
    if of_q:
        dq = q.new_empty(q.shape)
        programs = _QueryPrograms("query_grads", q, k, v, work, scale)
        programs.launch(kernels.query_grads, [q, k, v, d_out], stats, delta, dq)
    if of_kv:
        dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
        options = _options_for("key_grads", q, v)
        tables = work.key_blocks(options["OWN"], options["STEP"])
        _launch(
            kernels.key_grads, (len(tables.keys) * groups,), *tables, q, k, v, d_out, stats, delta,
            dk, dv, *_strides(q, k, v, d_out), heads, work.before, work.after, scale,
            work.forest.tokens, MEMBERS=heads // groups, **options,
        )  # fmt: skip
    return dq, dk, dv, d_sinks


def prepare_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stored: Tensor,
    work: BlockSource,
    slots: Tensor,
    scale: float,
    sinks: Tensor | None = None,
) -> Callable[..., Tensor]:
    def attend(
        q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        values = values[..., : v.shape[2]]
        keys.index_copy_(0, slots, k.detach())
        values.index_copy_(0, slots, v.detach())
        return decode(q, keys, values, sinks, work, scale)

    return attend
