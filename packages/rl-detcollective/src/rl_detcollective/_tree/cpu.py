"""The tree of float32 leaves on a CPU, in a single pass: no partial sum goes to memory."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from .._runtime import jit, threads
from .._runtime.llvm import F32, I64, like, loop, operation, read, write
from .._runtime.memory import claim, get_int

# A job, which each leaf's address follows.
_CLAIMED, _SIZE, _OUT, _COUNT, _LEAVES = range(5)
_SHARE = 1 << 14  # elements that a thread takes at a time
_LANES = 64
_MOST_LEVELS = 32


def add_tree(leaves: Sequence[Tensor], out: Tensor) -> None:
    """As `api.add_tree`, for contiguous tensors."""
    words = [0, out.numel(), out.data_ptr(), len(leaves), *map(Tensor.data_ptr, leaves)]
    threads.run(_work, (ctypes.c_int64 * len(words))(*words), -(-out.numel() // _SHARE))


@operation()
def _add_share(b: Any, job: Any, start: Any, stop: Any) -> None:
    out, count = (read(b, job, I64, 8 * word) for word in (_OUT, _COUNT))
    whole = b.and_(stop, I64(-_LANES))
    for first, end, lanes in ((start, whole, _LANES), (whole, stop, 1)):
        floats = ir.VectorType(F32, lanes)
        subtrees = cgutils.alloca_once(b, floats, _MOST_LEVELS)
        with loop(b, first, end, lanes) as index:
            offset = b.mul(index, I64(4))
            with loop(b, I64(0), count) as leaf:
                address = read(b, job, I64, b.mul(b.add(leaf, I64(_LEAVES)), I64(8)))
                _push(b, subtrees, leaf, count, read(b, address, floats, offset))
            total = b.load(subtrees)
            is_nan = b.fcmp_unordered("uno", total, total)
            write(b, out, b.select(is_nan, like(total, math.nan), total), offset)


def _push(b: Any, subtrees: Any, leaf: Any, count: Any, values: Any) -> None:
    """Like a binary counter, a leaf merges with the finished subtrees of its own size."""
    done = b.add(leaf, I64(1))
    height = b.ctpop(leaf)
    # The last leaf merges with all of them.
    merges = b.select(b.icmp_signed("==", done, count), height, b.cttz(done, cgutils.true_bit))
    total = cgutils.alloca_once_value(b, values)
    with loop(b, I64(0), merges) as merged:
        below = b.gep(subtrees, [b.sub(b.sub(height, merged), I64(1))])
        b.store(b.fadd(b.load(below), b.load(total)), total)
    b.store(b.load(total), b.gep(subtrees, [b.sub(height, merges)]))


@jit.native_kernel
def _work(job: int) -> None:
    while True:
        start = claim(job, _CLAIMED) * _SHARE
        stop = min(start + _SHARE, get_int(job, _SIZE))
        if start >= stop:
            return
        _add_share(job, start, stop)
