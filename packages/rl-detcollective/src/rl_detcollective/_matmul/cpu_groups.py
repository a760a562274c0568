"""Starting grouped products on a CPU: one native call, whose threads share out the groups."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._bins.formats import Bins
from . import cpu
from . import cpu_jobs as jobs
from . import cpu_steps as steps
from .cpu import LONGEST_GROUP, MOST_BLOCK_ROWS, Operands, ProductPlan, make_plan, plan_product
from .cpu_jobs import JOB_BYTES, GroupedJob
from .cpu_tiles import LANES, PANEL, THIN_ROWS
from .deferred import Deferred

_ANY = 1 << 62


def multiply_groups(
    a: Tensor, b: Tensor, out: Tensor, bounds: Tensor, paired: bool = False,
    deferred: Deferred | None = None,
) -> None:  # fmt: skip
    """Each group has a job for its number of rows: thin, turned or plain."""
    count, inner, columns = b.shape
    parts = _column_parts(b.shape[0], b.shape[2])
    operands = cpu.operands_of(a, b, paired)
    plans = _plan_groups(inner, columns // parts, operands, columns, out.itemsize)
    left_token, right_group, right_column = (
        x.stride(side) * x.itemsize for x, side in ((a, 0), (b, 0), (b, 2))
    )
    part = columns // parts
    strides = left_token, right_group, part * right_column, 0, out.itemsize * part
    addresses = a.data_ptr(), b.data_ptr(), out.data_ptr(), 0, 0
    _run_groups(plans, addresses, bounds, (count, 0, parts), strides, 0, deferred)


def add_grouped_products(
    to: Bins | Tensor, a: Tensor, b: Tensor, bounds: Tensor, count: int, paired: bool = False
) -> None:
    if count == 1 and isinstance(to, Tensor):  # then the threads share out its tiles
        cpu.add_products(to, a, b, tuple(bounds.tolist()), paired)
        return
    rows, inner = a.shape
    columns = b.shape[1]
    parts = _column_parts(count, columns)
    chunks = (len(bounds) - 1) // count
    mode, outputs = cpu.destination(to)
    part = columns // parts
    plans = _plan_grouped_terms(mode, rows, part, columns, cpu.operands_of(a, b, paired))
    strides = 0, 0, part * b.stride(1) * b.itemsize, 4 * rows * columns, 4 * part
    addresses = [x.data_ptr() for x in (a, b, *outputs)]
    _run_groups(plans, addresses, bounds, (count, chunks, parts), strides, chunks + inner // LANES)


class _GroupPlans:
    """Plans for one thread, each with the most tokens that it takes, as `GroupedJob.jobs`."""

    def __init__(self, plans: dict[int, ProductPlan]) -> None:
        self.plans = list(plans.values())
        self._jobs = [
            np.frombuffer(bytes(8 * cpu.ADDRESSES) + p.words, np.int64) for p in self.plans
        ]
        self.pairs = np.array([*zip(plans, (job.ctypes.data for job in self._jobs), strict=True)])


@functools.lru_cache(maxsize=256)
def _plan_groups(inner: int, columns: int, *layout: Any) -> _GroupPlans:
    sizes = {rows: rows for rows in (THIN_ROWS[-1], PANEL, 4 * PANEL)} | {_ANY: MOST_BLOCK_ROWS}
    plans = {most: plan_product(n, inner, columns, *layout, 1, 1, 1) for most, n in sizes.items()}
    return _GroupPlans(plans)


@functools.lru_cache(maxsize=256)
def _plan_grouped_terms(
    mode: int, rows: int, columns: int, out_row: int, operands: Operands
) -> _GroupPlans:
    """Planned for one long chunk, so that there is room for any."""
    order = list(steps.of_chunks((0, 4 * LONGEST_GROUP)))
    return _GroupPlans({_ANY: make_plan(mode, rows, columns, operands, (4 * out_row, 4), order, 1)})


def _column_parts(groups: int, columns: int) -> int:
    """Where there are few groups for a thread, each is cut into runs of whole panels."""
    most = min(torch.get_num_threads(), 4 * torch.get_num_threads() // groups)
    return next((n for n in range(most, 1, -1) if columns % (n * PANEL) == 0), 1)


def _run_groups(
    plans: _GroupPlans, addresses: Sequence[int], bounds: Tensor, counts: tuple[int, int, int],
    strides: tuple[int, ...], most_steps: int, deferred: Deferred | None = None,
) -> None:  # fmt: skip
    threads = torch.get_num_threads()
    buffers_at = JOB_BYTES + most_steps * jobs.STEP_BYTES
    buffers_at = cpu.round_up(buffers_at, 4096)
    worker_bytes = buffers_at + max(plan.scratch_bytes for plan in plans.plans)
    where = bounds.data_ptr(), *counts, plans.pairs.ctypes.data
    groups = GroupedJob(0, worker_bytes, buffers_at, *where, *strides)
    plan = plans.plans[-1]._replace(shares=threads, scratch_bytes=threads * worker_bytes)
    cpu.run_plan(plan, addresses, groups, plans, deferred)
