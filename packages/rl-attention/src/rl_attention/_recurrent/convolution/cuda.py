"""The convolution in Triton. A program walks one tree with a window of some channels."""

# Triton builds a tuple by adding to an empty one, and takes no annotation for that.
# mypy: disable-error-code="assignment"

# ruff: noqa: RUF005 (Triton cannot unpack a tuple into another)

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.triton_math import CUTOFF, clamp, exp
from ..cuda_tools import (
    CONTINUED,
    COUNT,
    PARENT,
    SOURCE,
    START,
    add_children,
    field,
    launch,
    load_tiles,
    store_tiles,
    tree_segments,
)
from ..segments import Segments

_BLOCK = tl.constexpr(128)


def forward(x: Tensor, taps: Tensor, segments: Segments, states: Tensor, silu: bool) -> Tensor:
    wide = x.float().contiguous()
    out = wide.new_empty(wide.shape)
    _launch(convolve, wide, taps, segments, silu, out, states, segments.saves)
    return out.to(x.dtype)


def backward(
    x: Tensor, taps: Tensor, d_out: Tensor, segments: Segments, silu: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and each segment's term of that of `taps`."""
    wide, d_out = (each.float().contiguous() for each in (x, d_out))
    d_x = wide.new_empty(wide.shape)
    terms = taps.new_empty(len(segments.table), *taps.shape)
    _launch(
        convolve_backward,
        wide,
        taps,
        segments,
        silu,
        d_out,
        d_x,
        terms,
        terms.new_empty(terms.shape),
    )
    return d_x.to(x.dtype), terms


def _launch(
    kernel: object, x: Tensor, taps: Tensor, segments: Segments, silu: bool, *more: Tensor
) -> None:
    channels = x.shape[1:].numel()
    grid = segments.trees, triton.cdiv(channels, _BLOCK.value)
    tables = segments.table, segments.bounds
    launch(kernel, grid, x, taps, *tables, *more, channels, SIZE=len(taps) - 1, SILU=silu)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    e = exp(clamp(-tl.abs(x), CUTOFF), CUTOFF)
    return tl.div_rn(tl.where(x < 0, e, 1.0), e + 1)


@triton.jit
def _weighted_sum(taps: tl.tuple, window: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    total = taps[SIZE]
    for tap in tl.static_range(SIZE):
        total = tl.fma(taps[tap], window[tap], total)
    return total


@triton.jit
def convolve(
    xs: tl.tensor, all_taps: tl.tensor, table: tl.tensor, bounds: tl.tensor, outs: tl.tensor,
    states: tl.tensor, saves: tl.tensor, channels: tl.tensor, SIZE: tl.constexpr,
    SILU: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    mask = columns < channels
    taps = load_tiles(all_taps + columns, channels, mask, SIZE + 1)
    root, end = tree_segments(bounds)
    tail = load_tiles(states + columns, channels, mask & (root < 0), SIZE - 1)
    for segment in range(root, end):
        source = field(table, segment, SOURCE)
        if source != CONTINUED:
            slot = states + source * (SIZE - 1) * channels + columns
            tail = load_tiles(slot, channels, mask & (source >= 0), SIZE - 1)
        start = field(table, segment, START)
        for token in range(start, start + field(table, segment, COUNT)):
            window = tail + (tl.load(xs + token * channels + columns, mask, other=0.0),)
            total = _weighted_sum(taps, window, SIZE)
            if SILU:
                total *= _sigmoid(total)
            tl.store(outs + token * channels + columns, total, mask)
            tail = window[1:]
            save = tl.load(saves + token).to(tl.int64)
            if save >= 0:
                target = states + save * (SIZE - 1) * channels + columns
                store_tiles(target, channels, mask, tail, SIZE - 1)


@triton.jit
def _parent_of(table: tl.tensor, row: tl.tensor, segment: tl.tensor) -> tuple:
    """A row's parent and its segment. Above the root both are negative."""
    is_first = row <= field(table, segment, START)
    segment = tl.where(is_first, field(table, segment, PARENT), segment)
    end = field(table, segment, START) + field(table, segment, COUNT)
    return tl.where(is_first, end, row) - 1, segment


@triton.jit
def convolve_backward(
    xs: tl.tensor, all_taps: tl.tensor, table: tl.tensor, bounds: tl.tensor, d_outs: tl.tensor,
    d_xs: tl.tensor, terms: tl.tensor, handed_up: tl.tensor, channels: tl.tensor,
    SIZE: tl.constexpr, SILU: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    mask = columns < channels
    taps = load_tiles(all_taps + columns, channels, mask, SIZE + 1)
    size = (SIZE + 1) * channels
    root, end = tree_segments(bounds)
    for done in range(end - root):
        segment = end - 1 - done
        count = field(table, segment, COUNT)
        last = field(table, segment, START) + count - 1
        # The window moves towards the root. `row` is the next one to enter it.
        row = last
        row_segment = segment
        rest = ()
        for _ in tl.static_range(SIZE - 1):
            rest = (tl.load(xs + row * channels + columns, mask & (row >= 0), other=0.0),) + rest
            row, row_segment = _parent_of(table, row, row_segment)
        d_rest = add_children(table, segment, handed_up + columns, size, channels, mask, SIZE - 1)
        d_taps = load_tiles(terms + columns, channels, mask & (root < 0), SIZE + 1)
        for back in range(count):
            window = (tl.load(xs + row * channels + columns, mask & (row >= 0), other=0.0),) + rest
            row, row_segment = _parent_of(table, row, row_segment)
            at = (last - back) * channels + columns
            grad = tl.load(d_outs + at, mask, other=0.0)
            if SILU:
                total = _weighted_sum(taps, window, SIZE)
                sigmoid = _sigmoid(total)
                grad *= tl.fma(total * sigmoid, 1 - sigmoid, sigmoid)
            so_far = (tl.zeros_like(grad),) + d_rest
            d_window = ()
            added = ()
            for tap in tl.static_range(SIZE):
                d_window += (tl.fma(taps[tap], grad, so_far[tap]),)
                added += (tl.fma(window[tap], grad, d_taps[tap]),)
            d_taps = added + (d_taps[SIZE] + grad,)
            tl.store(d_xs + at, d_window[SIZE - 1], mask)
            rest = window[: SIZE - 1]
            d_rest = d_window[: SIZE - 1]
        store_tiles(terms + segment * size + columns, channels, mask, d_taps, SIZE + 1)
        store_tiles(handed_up + segment * size + columns, channels, mask, d_rest, SIZE - 1)
