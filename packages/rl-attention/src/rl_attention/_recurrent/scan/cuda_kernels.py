"""The scan's Triton kernels, which `cpu.py` explains.

A sweep's grid is trees, heads and blocks of columns. A block is a tuple of `[CHAINS, LANES]` tiles,
and tile `i` has row `i` of each chain. So a chain is a run of element-wise multiply-adds, in which
no register layout can change the order.
"""

# Triton builds a tuple by adding to an empty one, and takes no annotation for that.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ..._runtime.triton_math import CUTOFF, clamp, exp, fold
from .. import order
from ..cuda_tools import (
    CONTINUED,
    COUNT,
    PARENT,
    SOURCE,
    START,
    add_children,
    field,
    load_tiles,
    store_tiles,
    tree_segments,
)
from . import inputs

LANES = tl.constexpr(order.LANES)
CHAINS = tl.constexpr(order.CHAINS)
_NEGLIGIBLE = tl.constexpr(order.NEGLIGIBLE)
_NORM_EPS = tl.constexpr(order.NORM_EPS)
_GATES = tl.constexpr(len(inputs.GATES))
_LOG_DECAY = tl.constexpr(inputs.LOG_DECAY)
_STRENGTH = tl.constexpr(inputs.STRENGTH)
_SKIP = tl.constexpr(inputs.SKIP)


@triton.jit
def _head_row(token: tl.tensor) -> tl.tensor:
    """This program's row of a tensor of `[tokens * heads, ...]`."""
    return token * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _columns(row: tl.tensor) -> tl.tensor:
    """The offsets of this program's columns in that row."""
    return (row * tl.num_programs(2) + tl.program_id(2)) * LANES + tl.arange(0, LANES)


@triton.jit
def _block(states: tl.tensor, TILES: tl.constexpr) -> tuple:
    """This program's first tile in slot 0, the size of a slot, and a mask that hides nothing."""
    size: tl.constexpr = TILES * CHAINS * LANES
    tile = tl.arange(0, CHAINS)[:, None] * (TILES * LANES) + tl.arange(0, LANES)[None, :]
    first = (tl.program_id(1) * tl.num_programs(2) + tl.program_id(2)) * size
    return states + first + tile, tl.num_programs(1) * tl.num_programs(2) * size, tile >= 0


@triton.jit
def _rows(row: tl.tensor, TILES: tl.constexpr) -> tuple:
    """A vector with a number for each row of a block, in tiles of `[CHAINS, 1]`."""
    firsts = tl.arange(0, CHAINS)[:, None] * TILES
    return load_tiles(row + firsts, 1, firsts >= 0, TILES)


@triton.jit
def _decay(gates: tl.tensor, row: tl.tensor) -> tl.tensor:
    return exp(clamp(tl.load(gates + row * _GATES + _LOG_DECAY), CUTOFF), CUTOFF)


@triton.jit
def _read(block: tl.tuple, probe: tl.tuple, TILES: tl.constexpr) -> tl.tensor:
    total = tl.zeros([CHAINS, LANES], tl.float32)
    for index in tl.static_range(TILES):
        total = tl.fma(probe[index], block[index], total)
    return fold(tl.trans(total), LANES, CHAINS) + 0.0  # as a sum from 0, it is never -0


@triton.jit
def _update(
    block: tl.tuple, decay: tl.tensor, left: tl.tuple, right: tl.tensor, TILES: tl.constexpr
) -> tuple:
    updated = ()
    for index in tl.static_range(TILES):
        updated += (tl.fma(left[index], right[None, :], block[index] * decay),)
    return updated


@triton.jit
def _hand_up(block: tl.tuple, decay: tl.tensor, TILES: tl.constexpr) -> tuple:
    handed = ()
    for index in tl.static_range(TILES):
        tile = block[index] * decay
        handed += (tl.where(tl.abs(tile) < _NEGLIGIBLE, 0.0, tile),)
    return handed


@triton.jit
def _row_blocks(rows: tl.tensor, row: tl.tensor, BLOCKS: tl.constexpr) -> tuple:
    lanes = tl.arange(0, LANES)
    return load_tiles(rows + row * (BLOCKS * LANES) + lanes, LANES, lanes >= 0, BLOCKS)


@triton.jit
def _lane_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(fold(x, 1, LANES))


@triton.jit
def _dot(x: tl.tuple, y: tl.tuple, BLOCKS: tl.constexpr) -> tl.tensor:
    total = tl.zeros([LANES], tl.float32)
    for index in tl.static_range(BLOCKS):
        total = tl.fma(x[index], y[index], total)
    return _lane_sum(total)


@triton.jit
def normalize(xs: tl.tensor, units: tl.tensor, factors: tl.tensor, BLOCKS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    x = _row_blocks(xs, row, BLOCKS)
    factor = tl.div_rn(1.0, tl.sqrt_rn(_dot(x, x, BLOCKS) + _NORM_EPS))
    tl.store(factors + row, factor)
    for index in tl.static_range(BLOCKS):
        tl.store(units + (row * BLOCKS + index) * LANES + tl.arange(0, LANES), x[index] * factor)


@triton.jit
def scan(
    gates: tl.tensor, table: tl.tensor, bounds: tl.tensor, qs: tl.tensor, ks: tl.tensor,
    vs: tl.tensor, outs: tl.tensor, errors: tl.tensor, states: tl.tensor, saves: tl.tensor,
    scale: tl.tensor, members: tl.tensor, TILES: tl.constexpr, ROW_WIDTH: tl.constexpr,
    IS_DELTA: tl.constexpr,
) -> None:  # fmt: skip
    stored, slot_size, everywhere = _block(states, TILES)
    root, end = tree_segments(bounds)
    block = load_tiles(stored, LANES, ~everywhere, TILES)
    for segment in range(root, end):
        source = field(table, segment, SOURCE)
        if source != CONTINUED:
            block = load_tiles(
                stored + source * slot_size, LANES, everywhere & (source >= 0), TILES
            )
        start = field(table, segment, START)
        for token in range(start, start + field(table, segment, COUNT)):
            row = _head_row(token)
            k = _rows(ks + row // members * ROW_WIDTH, TILES)
            v = tl.load(vs + _columns(row))
            decay = _decay(gates, row)
            error = v
            if IS_DELTA:
                error = v - _read(block, k, TILES) * decay
            if errors is not None:
                tl.store(errors + _columns(row), error)
            written = error * tl.load(gates + row * _GATES + _STRENGTH)
            block = _update(block, decay, k, written, TILES)
            out = _read(block, _rows(qs + row // members * ROW_WIDTH, TILES), TILES) * scale
            tl.store(outs + _columns(row), tl.fma(tl.load(gates + row * _GATES + _SKIP), v, out))
            save = tl.load(saves + token).to(tl.int64)
            if save >= 0:
                store_tiles(stored + save * slot_size, LANES, everywhere, block, TILES)


@triton.jit
def sweep_values(
    gates: tl.tensor, table: tl.tensor, bounds: tl.tensor, qs: tl.tensor, ks: tl.tensor,
    d_reads: tl.tensor, d_writtens: tl.tensor, states: tl.tensor, members: tl.tensor,
    TILES: tl.constexpr, ROW_WIDTH: tl.constexpr, IS_DELTA: tl.constexpr,
) -> None:  # fmt: skip
    stored, size, everywhere = _block(states, TILES)
    root, end = tree_segments(bounds)
    for done in range(end - root):
        segment = end - 1 - done
        block = add_children(table, segment, stored, size, LANES, everywhere, TILES)
        count = field(table, segment, COUNT)
        last = field(table, segment, START) + count - 1
        decay = tl.full([], 1.0, tl.float32)
        for back in range(count):
            row = _head_row(last - back)
            q = _rows(qs + row // members * ROW_WIDTH, TILES)
            block = _update(block, decay, q, tl.load(d_reads + _columns(row)), TILES)
            k = _rows(ks + row // members * ROW_WIDTH, TILES)
            d_written = _read(block, k, TILES)
            tl.store(d_writtens + _columns(row), d_written)
            if IS_DELTA:
                d_recall = d_written * (tl.load(gates + row * _GATES + _STRENGTH) * -1.0)
                block = _update(block, 1.0, k, d_recall, TILES)
            decay = _decay(gates, row)
        store_tiles(
            stored + segment * size, LANES, everywhere, _hand_up(block, decay, TILES), TILES
        )


@triton.jit
def sweep_keys(
    gates: tl.tensor, table: tl.tensor, bounds: tl.tensor, qs: tl.tensor, ks: tl.tensor,
    d_reads: tl.tensor, writtens: tl.tensor, d_recalls: tl.tensor, d_keys: tl.tensor,
    states: tl.tensor, members: tl.tensor, TILES: tl.constexpr, ROW_WIDTH: tl.constexpr,
    IS_DELTA: tl.constexpr,
) -> None:  # fmt: skip
    stored, size, everywhere = _block(states, TILES)
    root, end = tree_segments(bounds)
    for done in range(end - root):
        segment = end - 1 - done
        block = add_children(table, segment, stored, size, LANES, everywhere, TILES)
        count = field(table, segment, COUNT)
        last = field(table, segment, START) + count - 1
        decay = tl.full([], 1.0, tl.float32)
        for back in range(count):
            row = _head_row(last - back)
            d_read = _rows(d_reads + row * ROW_WIDTH, TILES)
            block = _update(block, decay, d_read, tl.load(qs + _columns(row // members)), TILES)
            d_key = _read(block, _rows(writtens + row * ROW_WIDTH, TILES), TILES)
            tl.store(d_keys + _columns(row), d_key)
            if IS_DELTA:
                d_recall = _rows(d_recalls + row * ROW_WIDTH, TILES)
                block = _update(block, 1.0, d_recall, tl.load(ks + _columns(row // members)), TILES)
            decay = _decay(gates, row)
        store_tiles(
            stored + segment * size, LANES, everywhere, _hand_up(block, decay, TILES), TILES
        )


@triton.jit
def sweep_queries(
    gates: tl.tensor, table: tl.tensor, bounds: tl.tensor, ks: tl.tensor, d_reads: tl.tensor,
    writtens: tl.tensor, d_recalls: tl.tensor, d_queries: tl.tensor, d_keys: tl.tensor,
    products: tl.tensor, states: tl.tensor, members: tl.tensor, TILES: tl.constexpr,
    ROW_WIDTH: tl.constexpr, IS_DELTA: tl.constexpr,
) -> None:  # fmt: skip
    stored, size, everywhere = _block(states, TILES)
    root, end = tree_segments(bounds)
    for segment in range(root, end):
        # A segment's slot holds the gradient that left it, and after this its last state.
        parent = field(table, segment, PARENT)
        has_parent = everywhere & (parent >= 0)
        block = load_tiles(stored + parent * size, LANES, has_parent, TILES)
        gradient = load_tiles(stored + segment * size, LANES, has_parent, TILES)
        tl.store(products + _columns(_head_row(segment)), _read(block, gradient, TILES))
        start = field(table, segment, START)
        for token in range(start, start + field(table, segment, COUNT)):
            row = _head_row(token)
            decay = _decay(gates, row)
            if IS_DELTA:
                d_recall = _rows(d_recalls + row * ROW_WIDTH, TILES)
                tl.store(d_keys + _columns(row), _read(block, d_recall, TILES) * decay)
            written = _rows(writtens + row * ROW_WIDTH, TILES)
            block = _update(block, decay, written, tl.load(ks + _columns(row // members)), TILES)
            d_query = _read(block, _rows(d_reads + row * ROW_WIDTH, TILES), TILES)
            tl.store(d_queries + _columns(row), d_query)
        store_tiles(stored + segment * size, LANES, everywhere, block, TILES)


@triton.jit
def finish_values(
    gates: tl.tensor, vs: tl.tensor, errors: tl.tensor, d_reads: tl.tensor, d_vs: tl.tensor,
    d_gates: tl.tensor, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """`d_vs` comes with the gradient of what was written."""
    row = tl.program_id(0).to(tl.int64)
    v = _row_blocks(vs, row, BLOCKS)
    d_read = _row_blocks(d_reads, row, BLOCKS)
    d_written = _row_blocks(d_vs, row, BLOCKS)
    d_strength = _dot(_row_blocks(errors, row, BLOCKS), d_written, BLOCKS)
    tl.store(d_gates + row * _GATES + _STRENGTH, d_strength)
    tl.store(d_gates + row * _GATES + _SKIP, _dot(v, d_read, BLOCKS))
    tl.debug_barrier()  # several warps hold each block, and all must have read it
    d_v = ()
    for index in tl.static_range(BLOCKS):
        d_v += (d_written[index] * tl.load(gates + row * _GATES + _STRENGTH),)
        total = tl.fma(tl.load(gates + row * _GATES + _SKIP), d_read[index], d_v[index])
        tl.store(d_vs + (row * BLOCKS + index) * LANES + tl.arange(0, LANES), total)
    tl.store(d_gates + row * _GATES + _LOG_DECAY, _dot(v, d_v, BLOCKS))


@triton.jit
def finish_decays(
    table: tl.tensor, qs: tl.tensor, d_queries: tl.tensor, products: tl.tensor, d_gates: tl.tensor,
    members: tl.tensor, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    segment = tl.program_id(0).to(tl.int64)
    blocks = _row_blocks(products, _head_row(segment), BLOCKS)
    total = tl.zeros([LANES], tl.float32)
    for index in tl.static_range(BLOCKS):
        total += blocks[index]
    d_log_decay = _lane_sum(total)
    start = field(table, segment, START)
    for token in range(start, start + field(table, segment, COUNT)):
        row = _head_row(token)
        q = _row_blocks(qs, row // members, BLOCKS)
        place = d_gates + row * _GATES + _LOG_DECAY
        change = tl.load(place) - _dot(q, _row_blocks(d_queries, row, BLOCKS), BLOCKS)
        tl.debug_barrier()  # every thread reads the place, and one then overwrites it
        tl.store(place, d_log_decay)
        d_log_decay += change


@triton.jit
def _add_heads(
    total: tl.tuple, rows: tl.tensor, first: tl.tensor, members: tl.tensor, BLOCKS: tl.constexpr
) -> tuple:
    for member in range(members):
        blocks = _row_blocks(rows, first + member, BLOCKS)
        added = ()
        for index in tl.static_range(BLOCKS):
            added += (total[index] + blocks[index],)
        total = added
    return total


@triton.jit
def finish_keys(
    units: tl.tensor, factors: tl.tensor, by_head: tl.tensor, more_by_head: tl.tensor,
    totals: tl.tensor, members: tl.tensor, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Add up a group's gradients of a query or a key, and take them back through its norm."""
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, LANES)
    grad = load_tiles(totals + lanes, LANES, lanes < 0, BLOCKS)
    grad = _add_heads(grad, by_head, row * members, members, BLOCKS)
    if more_by_head is not None:
        grad = _add_heads(grad, more_by_head, row * members, members, BLOCKS)
    if factors is not None:
        unit = _row_blocks(units, row, BLOCKS)
        along = _dot(unit, grad, BLOCKS) * -1.0
    for index in tl.static_range(BLOCKS):
        block = grad[index]
        if factors is not None:
            block = tl.fma(along, unit[index], block) * tl.load(factors + row)
        tl.store(totals + (row * BLOCKS + index) * LANES + lanes, block)
