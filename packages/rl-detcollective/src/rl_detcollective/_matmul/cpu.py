"""Planning a product for the CPU's caches and threads, and starting it. No plan changes a bit."""

import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._bins.formats import Bins
from .._runtime.llvm import HAS_AVX512
from .._runtime.threads import run
from . import cpu_jobs as jobs
from . import cpu_loops as loops
from . import cpu_steps as steps
from .cpu_jobs import JOB_BYTES, Job
from .cpu_loops import SLAB
from .cpu_tiles import LANES, PANEL, ROWS, SLOT, THIN_ROWS

# Numbers in the packed panels, which should fill about half of the second-level cache.
_PACKED = (120 if HAS_AVX512 else 48) << 10
LONGEST_GROUP = 2048
MOST_BLOCK_ROWS = 22 * SLAB
# Below this many multiply-adds, waking the threads takes longer than they save.
_LEAST_SHARED = 1 << 19
# Packing a column takes about as long as multiplying it by this many rows.
_PACKING_ROWS = 24
ADDRESSES = Job._fields.index("mode")
_write_job = struct.Struct(f"{ADDRESSES}q{8 * (len(Job._fields) - ADDRESSES)}s").pack_into


class _Operand(NamedTuple):
    """Bytes from one row (or column) to the next, from one k to the next, and of a number."""

    outer: int
    k: int
    size: int


class ProductPlan(NamedTuple):
    """The part of a job that depends only on shapes and strides, so that it can be cached."""

    words: bytes
    table: np.ndarray  # which `words` points to
    is_turned: bool
    shares: int
    scratch_bytes: int


def multiply(a: Tensor, b: Tensor, out: Tensor, leaves: int, parts: int) -> None:
    shape = a.shape
    # The kernel for a few rows reads only float32 on the left, and so few are cheap to widen.
    if a.itemsize == 2 and shape[0] <= THIN_ROWS[-1]:
        a = a.float()
    plan = plan_product(
        shape, b.shape[1], a.stride(), b.stride(), a.itemsize, b.itemsize, out.stride(0),
        leaves, parts, torch.get_num_threads(),
    )  # fmt: skip
    left, right = (b, a) if plan.is_turned else (a, b)
    run_plan(plan, left.data_ptr(), right.data_ptr(), out.data_ptr(), 0, 0, 0)


def add_products(to: Bins | Tensor, a: Tensor, b: Tensor, bounds: tuple[int, ...]) -> None:
    """Add each chunk's product to compact counts or to a matrix, tile by tile."""
    mode, outputs = destination(to)
    plan = _plan_terms(
        mode, a.shape[0], b.shape[1], a.stride(), b.stride(), a.itemsize, b.itemsize,
        bounds, torch.get_num_threads(),
    )  # fmt: skip
    run_plan(plan, a.data_ptr(), b.data_ptr(), *(part.data_ptr() for part in outputs), 0)


def destination(to: Bins | Tensor) -> tuple[int, Sequence[Tensor]]:
    """The kind of job that adds to it, and that job's three outputs."""
    return (jobs.ADD, (to, to, to)) if isinstance(to, Tensor) else (jobs.ADD_TERMS, to)


@functools.lru_cache(maxsize=4096)
def plan_product(shape: Any, columns: int, *rest: Any) -> ProductPlan:
    rows, inner = shape
    *layout, out_row, leaves, parts, threads = rest
    left, right = operands(*layout)
    order = list(steps.of_leaves(inner, leaves, parts))
    mode = jobs.STORE
    if right.k == right.size and rows < columns:
        is_whole = order[0].length * right.size % (4 * LANES) == 0 and columns >= LANES
        # As in decoding: each weight is used too few times to repay packing it.
        if rows <= THIN_ROWS[-1] and left.k == left.size == 4 and is_whole:
            mode = jobs.STORE_THIN
        elif rows <= 4 * PANEL:
            # The right operand, a weight, is the larger: stream it, and pack the left one.
            mode = jobs.STORE_TURNED
            rows, columns = columns, rows
            left, right = right, left
    return make_plan(mode, rows, columns, left, right, 4 * out_row, order, threads)


@functools.lru_cache(maxsize=256)
def _plan_terms(mode: int, rows: int, columns: int, *rest: Any) -> ProductPlan:
    *layout, bounds, threads = rest
    left, right = operands(*layout)
    order = list(steps.of_chunks(bounds))
    return make_plan(mode, rows, columns, left, right, 4 * columns, order, threads)


def operands(a: Any, b: Any, a_size: int, b_size: int) -> tuple[_Operand, _Operand]:
    left = _Operand(a[0] * a_size, a[1] * a_size, a_size)
    return left, _Operand(b[1] * b_size, b[0] * b_size, b_size)


def make_plan(
    mode: int,
    rows: int,
    columns: int,
    left: _Operand,
    right: _Operand,
    out_row: int,
    order: Sequence[steps.ChainStep],
    threads: int,
) -> ProductPlan:
    inner = sum(step.length for step in order)
    threads = threads if max(rows, 16) * inner * columns >= _LEAST_SHARED else 1
    is_thin = mode == jobs.STORE_THIN
    share_rows, share_columns = _share(rows, columns, threads, is_thin)
    # A left operand that must be turned is turned once for each block of columns, so use few.
    panels, room = (3, _PACKED) if left.k == left.size else (9, _PACKED * 5 // 4)
    wanted = round_up(min(share_columns, panels * PANEL), LANES)
    most = min(room // wanted, LONGEST_GROUP) // steps.GRAIN * steps.GRAIN
    table = steps.table(order, most)
    pieces = [steps.ChainStep(*row) for row in table.tolist()]
    group_length = round_up(max(step.offset + step.length for step in pieces), LANES)
    widest = max(min(room // group_length, 16 * PANEL) // PANEL, 1) * PANEL
    block_columns = _even_part(share_columns, widest, PANEL)

    stack = (max(step.slot for step in pieces) + 1) * SLOT
    # A chain that outlasts a group of steps waits in memory, so each tile then needs its own stack.
    is_carried = any(step.offset == 0 and (step.resumes or step.slot) for step in pieces)
    block_rows = _even_part(share_rows, MOST_BLOCK_ROWS, SLAB) if is_carried else share_rows
    stacks = block_rows // ROWS * (block_columns // PANEL) if is_carried and not is_thin else 1
    # A thread's scratch holds its panels, a slab of left rows, transposed outputs, and the stacks.
    slab_at = 4 * group_length * block_columns
    turned_at = slab_at + 4 * SLAB * (group_length + LANES)
    stacks_at = turned_at + 4 * SLAB * (block_columns + LANES)
    share_bytes = round_up(stacks_at + stacks * stack, 4096)
    words = (
        mode, rows, columns, *left, right.k, right.outer, right.size, out_row,
        table.ctypes.data, len(table), share_rows, share_columns, block_rows, block_columns,
        group_length, stack if is_carried else 0, share_bytes, slab_at, turned_at, stacks_at,
    )  # fmt: skip
    shares = -(-rows // share_rows) * -(-columns // share_columns)
    packed = struct.pack(f"{len(words)}q", *words)
    return ProductPlan(packed, table, mode == jobs.STORE_TURNED, shares, shares * share_bytes)


def _share(rows: int, columns: int, threads: int, is_thin: bool) -> tuple[int, int]:
    """The rectangle of outputs for one thread, among the grids that `threads` can form."""
    grids = [(down, threads // down) for down in range(1, 2 if is_thin else threads + 1)]
    shares = [
        (round_up(-(-rows // down), SLAB), round_up(-(-columns // across), 2 * LANES))
        for down, across in grids
    ]
    return min(shares, key=lambda s: (min(s[0], rows) + _PACKING_ROWS) * min(s[1], columns))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _even_part(whole: int, most: int, multiple: int) -> int:
    return round_up(-(-whole // -(-whole // most)), multiple)


class _Scratch(threading.local):
    """A calling thread's job and its workers' buffers, kept so that no call faults pages in."""

    size = 0

    def grow(self, size: int) -> None:
        # NumPy puts 4 MiB and more on huge pages, where the panels cannot collide in the cache.
        size = max(size, 4 << 20)
        memory = np.empty(size + JOB_BYTES + (2 << 20), np.uint8)
        memory = memory[-memory.ctypes.data % (2 << 20) :]
        self.memory = memory.data
        self.address = memory.ctypes.data
        self.size = size


_scratch = _Scratch()


def run_plan(plan: ProductPlan, *addresses: int) -> None:
    if _scratch.size < plan.scratch_bytes:
        _scratch.grow(plan.scratch_bytes)
    job = _scratch.address
    _write_job(_scratch.memory, 0, 0, job + JOB_BYTES, *addresses, plan.words)
    run(loops.work, job, plan.shares)
