"""What the recurrent CPU kernels are made of: jobs, vectors of `LANES` floats, and staging.

Addresses are plain integers, and count bytes. A kernel first *stages* a segment's rows: it copies
them to its scratch memory as float32, padded with zeros to whole vectors.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from .._runtime import jit, llvm, threads
from .._runtime.llvm import DTYPE_CODES, F32, I32, I64, operation
from .._runtime.memory import accessors, claim
from .._runtime.vectors import Vector, same_type
from .order import LANES
from .segments import COUNT, FIELDS, START, Segments

FLOAT = 4
VECTOR = FLOAT * LANES
_FIELD_COUNT = len(FIELDS)
_NEXT_TASK, _NEXT_WORKER = range(2)
# Fewer multiply-adds than this do not repay waking a thread.
_WORK_OF_A_THREAD = 1 << 16
_FLOATS = ir.VectorType(F32, LANES)
_HALF_OR_FULL = llvm.FLOAT32, llvm.BFLOAT16, llvm.FLOAT16


def _integers(names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names.split()]


_ROWS = np.dtype(_integers("address token group member dtype"))  # with its strides
_COMMON = _integers("next_task next_worker tasks workers scratch scratch_size table bounds saves")


class JobLayout:
    """A kernel's arguments as one record in memory, since OpenMP hands a thread only one address.

    Args:
        integers: Names of numbers, and of contiguous float32 tensors, which go by their address.
        rows: Names of tensors of any strides and dtype, `[tokens, groups, members, width]`.
    """

    def __init__(self, integers: str, rows: str) -> None:
        self._integers = integers.split()
        self._rows = rows.split()
        dtype = np.dtype([*_COMMON, *_integers(integers), *((x, _ROWS) for x in self._rows)])
        self._words = ctypes.c_int64 * (dtype.itemsize // 8)
        record = numba.from_dtype(dtype)
        pointer = numba.core.datamodel.default_manager[record].get_value_type()
        #: In a kernel, the record at an address.
        self.at = operation(record)(lambda b, address: b.inttoptr(address, pointer))

    def run(
        self,
        kernel: Callable[[int], None],
        segments: Segments,
        parts: int,
        work: int,
        scratch_size: int,
        /,
        **fields: Any,
    ) -> None:
        """Run `parts` tasks for each tree, which have `work` multiply-adds in all."""
        if not work:
            return
        tasks = segments.trees * parts
        workers = min(torch.get_num_threads(), tasks, 1 + work // _WORK_OF_A_THREAD)
        scratch = torch.empty(workers * scratch_size, dtype=torch.uint8)
        values: list[Any] = [0, 0, tasks, workers, scratch, scratch_size, *segments[:3]]
        values += [fields.get(name, 0) for name in self._integers]
        for name in self._rows:
            values += _described(fields.get(name))
        job = self._words(*(x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in values))
        threads.run(_compiled(kernel), job, workers)


def _described(x: Tensor | None) -> list[Any]:
    if x is None:
        return [0] * len(_ROWS.names or ())
    if not x.data_ptr():
        raise TypeError(f"the kernels need plain tensors, but a {type(x).__name__} has no memory")
    token, group, member, *_ = (stride * x.element_size() for stride in x.stride())
    return [x, token, group, member, DTYPE_CODES[x.dtype]]


@cache
def _compiled(kernel: Callable[[int], None]) -> Any:
    return jit.native_kernel(kernel)


@jit.helper
def claim_scratch(job: Any, address: int) -> int:
    """This thread's scratch memory, or 0 if more threads have come than were wanted."""
    worker = claim(address, _NEXT_WORKER)
    return job.scratch + worker * job.scratch_size if worker < job.workers else 0


@jit.helper
def claim_task(address: int) -> int:
    return claim(address, _NEXT_TASK)


get_float, set_float = accessors(types.float32, F32)
_to_vector = operation(Vector(types.float32, LANES))
load = _to_vector(lambda b, address: llvm.read(b, address, _FLOATS))
store = operation()(lambda b, address, x: llvm.write(b, address, x))
zeros = _to_vector(lambda b: _FLOATS([0.0] * LANES))
#: `scalar * x + total`, rounded once.
add_scaled = same_type(
    lambda b, total, scalar, x: llvm.fma(b, llvm.splat(b, scalar, LANES), x, total)
)


@operation(types.int64)
def get_index(b: Any, address: Any, index: Any) -> Any:
    return b.sext(b.load(b.gep(llvm.pointer(b, address, I32), [index])), I64)


@jit.helper
def segment_field(job: Any, segment: int, field: int) -> int:
    return get_index(job.table, segment * _FIELD_COUNT + field)


@jit.helper
def segment_rows(job: Any, segment: int) -> tuple[int, int]:
    """Its first row, and how many it has."""
    return segment_field(job, segment, START), segment_field(job, segment, COUNT)


@jit.helper
def tree_segments(job: Any, tree: int) -> tuple[int, int]:
    """Its root, and the segment after its last."""
    return get_index(job.bounds, tree), get_index(job.bounds, tree + 1)


@jit.helper
def padded(width: int) -> int:
    """The bytes of a staged row."""
    return (width + LANES - 1) // LANES * VECTOR


@jit.helper
def clear(address: int, size: int) -> None:
    for at in range(address, address + size, VECTOR):
        store(at, zeros())


@jit.helper
def row_at(rows: Any, token: int, group: int, member: int, column: int) -> int:
    start = rows.address + token * rows.token + group * rows.group + member * rows.member
    return start + column * (FLOAT if rows.dtype == llvm.FLOAT32 else 2)


def _convert(is_stored: bool, b: Any, staged: Any, row: Any, width: Any, dtype: Any) -> None:
    whole = b.and_(width, I64(-LANES))
    for code in llvm.cases(b, dtype, _HALF_OR_FULL):
        size = FLOAT if code == llvm.FLOAT32 else 2
        for first, end, lanes in ((I64(0), whole, LANES), (whole, width, 1)):
            with llvm.loop(b, first, end, lanes) as column:
                ours = b.add(staged, b.mul(column, I64(FLOAT)))
                theirs = b.add(row, b.mul(column, I64(size)))
                if is_stored:
                    llvm.write_floats(
                        b, theirs, llvm.read(b, ours, ir.VectorType(F32, lanes)), code
                    )
                else:
                    llvm.write(b, ours, llvm.read_floats(b, theirs, code, lanes))


_read_row = operation()(lambda b, *arguments: _convert(False, b, *arguments))
_write_row = operation()(lambda b, *arguments: _convert(True, b, *arguments))


@jit.helper
def stage_row(staged: int, row: int, width: int, dtype: int) -> None:
    store(staged + padded(width) - VECTOR, zeros())
    _read_row(staged, row, width, dtype)


@jit.helper
def unstage_row(staged: int, row: int, width: int, dtype: int) -> None:
    _write_row(staged, row, width, dtype)


@jit.helper
def stage(staged: int, rows: Any, start: int, count: int, width: int) -> None:
    """Stage `count` tokens of `rows`, from the address `start` in the first."""
    for t in range(count):
        stage_row(staged + t * padded(width), start + t * rows.token, width, rows.dtype)


@jit.helper
def unstage(staged: int, rows: Any, start: int, count: int, width: int) -> None:
    for t in range(count):
        unstage_row(staged + t * padded(width), start + t * rows.token, width, rows.dtype)
