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

from .._bins import Bins
from .._llvm import HAS_AVX512, LANES
from . import jobs, loops, steps
from .jobs import JOB_BYTES, Job
from .loops import SLAB
from .tiles import PANEL, ROWS, SLOT, THIN_ROWS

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


class Plan(NamedTuple):
    words: bytes
    table: np.ndarray  # which `words` points to
    is_turned: bool
    shares: int
    scratch_bytes: int


def multiply(a: Tensor, b: Tensor, out: Tensor, leaves: int, parts: int) -> None:
    shape = a.shape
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
def plan_product(shape: Any, columns: int, *rest: Any) -> Plan:
    (rows, inner), (*layout, out_row, leaves, parts, threads) = shape, rest
    left, right = operands(*layout)
    order, mode = list(steps.of_leaves(inner, leaves, parts)), jobs.STORE
    if right.k == right.size and rows < columns:
        is_whole = order[0].length * right.size % (4 * LANES) == 0 and columns >= LANES
        if rows <= THIN_ROWS[-1] and left.k == left.size == 4 and is_whole:
            mode = jobs.STORE_THIN
        elif rows <= 4 * PANEL:
            # The right operand, a weight, is the larger: stream it, and pack the left one.
            mode, rows, columns, left, right = jobs.STORE_TURNED, columns, rows, right, left
    return make_plan(mode, rows, columns, left, right, 4 * out_row, order, threads)


@functools.lru_cache(maxsize=256)
def _plan_terms(mode: int, rows: int, columns: int, *rest: Any) -> Plan:
    *layout, bounds, threads = rest
    (left, right), order = operands(*layout), list(steps.of_chunks(bounds))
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
    order: Sequence[steps.Step],
    threads: int,
) -> Plan:
    inner = sum(step.length for step in order)
    threads = threads if max(rows, 16) * inner * columns >= _LEAST_SHARED else 1
    is_thin = mode == jobs.STORE_THIN
    share_rows, share_columns = _share(rows, columns, threads, is_thin)
    # A left operand that must be turned is turned once for each block of columns, so use few.
    panels, room = (3, _PACKED) if left.k == left.size else (9, _PACKED * 5 // 4)
    wanted = round_up(min(share_columns, panels * PANEL), LANES)
    most = min(room // wanted, LONGEST_GROUP) // steps.GRAIN * steps.GRAIN
    table = steps.table(order, most)
    pieces = [steps.Step(*row) for row in table.tolist()]
    group_length = round_up(max(step.offset + step.length for step in pieces), LANES)
    widest = max(min(room // group_length, 16 * PANEL) // PANEL, 1) * PANEL
    block_columns = _even_part(share_columns, widest, PANEL)

    stack = (max(step.slot for step in pieces) + 1) * SLOT
    is_carried = any(step.offset == 0 and (step.resumes or step.slot) for step in pieces)
    block_rows = _even_part(share_rows, MOST_BLOCK_ROWS, SLAB) if is_carried else share_rows
    stacks = block_rows // ROWS * (block_columns // PANEL) if is_carried and not is_thin else 1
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
    return Plan(packed, table, mode == jobs.STORE_TURNED, shares, shares * share_bytes)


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
        self.memory, self.address, self.size = memory.data, memory.ctypes.data, size


def _find_openmp() -> Any:
    """torch's own threads spin after each operation, so another pool would fight them for cores."""
    # GNU's entry point, which the Intel and LLVM runtimes export too.
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        entry.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        entry.restype = None
    return entry


_scratch, _openmp, _work = _Scratch(), _find_openmp(), loops.work.ctypes


def run_plan(plan: Plan, *addresses: int) -> None:
    if _scratch.size < plan.scratch_bytes:
        _scratch.grow(plan.scratch_bytes)
    job = _scratch.address
    _write_job(_scratch.memory, 0, 0, job + JOB_BYTES, *addresses, plan.words)
    if plan.shares == 1 or _openmp is None:
        _work(job)
    else:
        _openmp(loops.work.address, job, torch.get_num_threads(), 0)
