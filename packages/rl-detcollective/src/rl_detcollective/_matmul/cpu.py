"""Planning a product for the CPU's caches and threads, and starting it. No plan changes a bit."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._bins.formats import Bins
from .._runtime.llvm import HAS_AVX512, HAS_PAIRS
from .._runtime.threads import run
from . import cpu_jobs as jobs
from . import cpu_loops as loops
from . import cpu_steps as steps
from .cpu_jobs import GroupedJob, Job
from .cpu_loops import SLAB
from .cpu_tiles import LANES, PANEL, ROWS, SLOT, THIN_ROWS
from .deferred import Deferred

# Numbers in the packed panels, which should fill about half of the second-level cache.
_PACKED = (120 if HAS_AVX512 else 48) << 10
# Where the left operand must be turned, wider panels are worth more than the rest of that cache.
_PACKED_BESIDE_TURNED = (180 if HAS_AVX512 else 60) << 10
LONGEST_GROUP = 2048
MOST_BLOCK_ROWS = 22 * SLAB
# Below this many multiply-adds, waking the threads takes longer than they save.
_LEAST_SHARED = 1 << 19
# Packing a column takes about as long as multiplying it by this many rows.
_PACKING_ROWS = 24
# And turning a left row, or fetching a weight's from memory, as long as this many columns.
_FETCHING_COLUMNS = 24
ADDRESSES = Job._fields.index("mode")
_Words = ctypes.c_int64 * (len(Job._fields) + len(GroupedJob._fields))
_pack_job = struct.Struct(
    f"{ADDRESSES}q{8 * (len(Job._fields) - ADDRESSES)}s{len(GroupedJob._fields)}q"
).pack
_NO_GROUPS = (0,) * len(GroupedJob._fields)


class _Operand(NamedTuple):
    """Bytes from one row (or column) to the next, from one k to the next, and of a number."""

    outer: int
    k: int
    size: int


class Operands(NamedTuple):
    """How a product's operands lie in memory, and whether it takes their k in pairs."""

    left: _Operand
    right: _Operand
    pairing: int


class ProductPlan(NamedTuple):
    """The part of a job that depends only on shapes and strides, so that it can be cached."""

    words: bytes
    table: np.ndarray  # which `words` points to
    is_turned: bool
    shares: int
    scratch_bytes: int


def multiply(
    a: Tensor, b: Tensor, out: Tensor, leaves: int, parts: int, paired: bool = False,
    deferred: Deferred | None = None,
) -> None:  # fmt: skip
    plan = plan_product(
        *a.shape, b.shape[1], operands_of(a, b, paired), out.stride(0), out.itemsize,
        leaves, parts, torch.get_num_threads(),
    )  # fmt: skip
    left, right = (b, a) if plan.is_turned else (a, b)
    run_plan(plan, (left.data_ptr(), right.data_ptr(), out.data_ptr(), 0, 0), deferred=deferred)


def add_products(
    to: Bins | Tensor, a: Tensor, b: Tensor, bounds: tuple[int, ...], paired: bool = False
) -> None:
    """Add each chunk's product to compact counts or to a matrix, tile by tile."""
    mode, outputs = destination(to)
    operands = operands_of(a, b, paired)
    plan = _plan_terms(mode, a.shape[0], b.shape[1], operands, bounds, torch.get_num_threads())
    run_plan(plan, [x.data_ptr() for x in (a, b, *outputs)])


def destination(to: Bins | Tensor) -> tuple[int, Sequence[Tensor]]:
    """The kind of job that adds to it, and that job's three outputs."""
    return (jobs.ADD, (to, to, to)) if isinstance(to, Tensor) else (jobs.ADD_TERMS, to)


def operands_of(a: Tensor, b: Tensor, paired: bool) -> Operands:
    """`b` may be a stack of matrices."""
    return _operands(a.stride(), b.stride()[-2:], a.itemsize, b.itemsize, paired)


@functools.lru_cache(maxsize=4096)
def _operands(a: Any, b: Any, a_size: int, b_size: int, paired: bool) -> Operands:
    left = _Operand(a[0] * a_size, a[1] * a_size, a_size)
    right = _Operand(b[1] * b_size, b[0] * b_size, b_size)
    return Operands(left, right, int(paired and HAS_PAIRS and a_size == b_size == 2))


@functools.lru_cache(maxsize=4096)
def plan_product(
    rows: int, inner: int, columns: int, operands: Operands, out_row: int, out_size: int,
    leaves: int, parts: int, threads: int,
) -> ProductPlan:  # fmt: skip
    left, right, pairing = operands
    order = list(steps.of_leaves(inner, leaves, parts))
    mode = jobs.STORE
    if right.k == right.size and rows < columns:
        is_whole = order[0].length * right.size % (4 * LANES) == 0 and columns >= LANES
        # As in decoding: each weight is used too few times to repay packing it.
        if rows <= THIN_ROWS[-1] and is_whole:
            mode = jobs.STORE_THIN
        elif rows <= 4 * PANEL:
            # The right operand, a weight, is the larger: stream it, and pack the left one.
            mode = jobs.STORE_TURNED
            rows, columns = columns, rows
            operands = Operands(right, left, pairing)
    return make_plan(mode, rows, columns, operands, (out_size * out_row, out_size), order, threads)


@functools.lru_cache(maxsize=256)
def _plan_terms(
    mode: int, rows: int, columns: int, operands: Operands, bounds: tuple[int, ...], threads: int
) -> ProductPlan:
    order = list(steps.of_chunks(bounds))
    return make_plan(mode, rows, columns, operands, (4 * columns, 4), order, threads)


def make_plan(
    mode: int,
    rows: int,
    columns: int,
    operands: Operands,
    out: tuple[int, int],
    order: Sequence[steps.ChainStep],
    threads: int,
) -> ProductPlan:
    """`out` has the bytes of one of the output's rows, and of one of its numbers."""
    left, right, pairing = operands
    inner = sum(step.length for step in order)
    threads = threads if max(rows, 16) * inner * columns >= _LEAST_SHARED else 1
    is_thin = mode == jobs.STORE_THIN
    is_left_slow = left.k != left.size or mode == jobs.STORE_TURNED
    share_rows, share_columns = _share(rows, columns, threads, is_thin, is_left_slow)
    # Rows of contiguous words are read where they lie. A sum's chunks may end within a pair.
    has_half_words = pairing and (mode >= jobs.ADD_TERMS or order[0].length % 2 == 1)
    packs_left = left.k != left.size or left.size << pairing != 4 or has_half_words
    # A left operand that must be turned is turned once for each block of columns, so use few.
    panels, room = (3, _PACKED) if left.k == left.size else (9, _PACKED_BESIDE_TURNED)
    wanted = round_up(min(share_columns, panels * PANEL), LANES)
    most = min(room // wanted, LONGEST_GROUP) // steps.GRAIN * steps.GRAIN
    table = steps.table(order, most << pairing)
    pieces = [steps.ChainStep(*row) for row in table.tolist()]
    longest = max(step.offset + step.length for step in pieces)
    group_length = round_up(longest, LANES << pairing) >> pairing
    widest = max(min(room // group_length, 16 * PANEL) // PANEL, 1) * PANEL
    block_columns = _even_part(share_columns, widest, PANEL)

    stack = (max(step.slot for step in pieces) + 1) * SLOT
    # A chain that outlasts a group of steps waits in memory, so each tile then needs its own stack.
    is_carried = any(step.offset == 0 and (step.resumes or step.slot) for step in pieces)
    block_rows = _even_part(share_rows, MOST_BLOCK_ROWS, SLAB) if is_carried else share_rows
    stacks = block_rows // ROWS * (block_columns // PANEL) if is_carried and not is_thin else 1
    # A thread's scratch holds its panels, a slab of left rows, transposed outputs, and the stacks.
    slab_at = 4 * group_length * block_columns
    slab_words = THIN_ROWS[-1] * (inner + LANES) if is_thin else SLAB * (group_length + LANES)
    turned_at = slab_at + 4 * slab_words
    written_at = turned_at + 4 * SLAB * (block_columns + LANES)
    stacks_at = written_at + (4 * SLAB * inner if is_thin or mode == jobs.STORE_TURNED else 0)
    share_bytes = round_up(stacks_at + stacks * stack, 4096)
    words = (
        mode, pairing, packs_left, rows, inner, columns, *left, right.k, right.outer, right.size,
        *out, table.ctypes.data, len(table), share_rows, share_columns, block_rows, block_columns,
        group_length, stack if is_carried else 0, share_bytes, slab_at, turned_at, written_at,
        stacks_at,
    )  # fmt: skip
    shares = -(-rows // share_rows) * -(-columns // share_columns)
    packed = struct.pack(f"{len(words)}q", *words)
    return ProductPlan(packed, table, mode == jobs.STORE_TURNED, shares, shares * share_bytes)


def _share(
    rows: int, columns: int, threads: int, is_thin: bool, is_left_slow: bool
) -> tuple[int, int]:
    """The rectangle of outputs for one thread, among the grids that `threads` can form."""
    grids = [(down, threads // down) for down in range(1, 2 if is_thin else threads + 1)]
    shares = [
        (round_up(-(-rows // down), SLAB), round_up(-(-columns // across), 2 * LANES))
        for down, across in grids
    ]

    def cost(share: tuple[int, int]) -> int:
        height = min(share[0], rows) + _PACKING_ROWS
        return height * (min(share[1], columns) + _FETCHING_COLUMNS * is_left_slow)

    return min(shares, key=cost)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _even_part(whole: int, most: int, multiple: int) -> int:
    return round_up(-(-whole // -(-whole // most)), multiple)


class _Scratch(threading.local):
    """A calling thread's workers' buffers, kept so that no call faults pages in."""

    size = 0

    def grow(self, size: int) -> None:
        # NumPy puts 4 MiB and more on huge pages, where the panels cannot collide in the cache.
        size = max(size, 4 << 20)
        self.memory = np.empty(size + (2 << 20), np.uint8)
        self.address = round_up(self.memory.ctypes.data, 2 << 20)
        self.size = size


_scratch = _Scratch()


def run_plan(
    plan: ProductPlan, addresses: Sequence[int], groups: GroupedJob | None = None, keep: Any = None,
    deferred: Deferred | None = None,
) -> None:  # fmt: skip
    """`keep` holds whatever `groups` points to, for as long as a recording of this call lives."""
    if _scratch.size < plan.scratch_bytes:
        _scratch.grow(plan.scratch_bytes)
    packed = _pack_job(
        0, _scratch.address, *addresses, groups is not None,
        *(deferred.words() if deferred else (0, 0)), plan.words, *(groups or _NO_GROUPS),
    )  # fmt: skip
    keep = plan, _scratch.memory, keep, deferred and deferred.context
    run(loops.work, _Words.from_buffer_copy(packed), plan.shares, keep)
