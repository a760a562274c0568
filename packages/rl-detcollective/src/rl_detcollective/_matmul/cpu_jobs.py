"""What the CPU threads are told about a product, as words in memory."""

from typing import Any, NamedTuple

import numba
from numba.extending import intrinsic

from .._runtime.llvm import I64, read
from .cpu_steps import ChainStep

# Where the results go: to `out`, to `out` transposed, to a few rows of `out`, into an
# `ExactSum`'s counts, or onto `out`.
STORE, STORE_TURNED, STORE_THIN, ADD_TERMS, ADD = range(5)
JOB_BYTES = 512
STEP_BYTES = 8 * len(ChainStep._fields)


class Job(NamedTuple):
    """A product, as int64 words in memory. Strides and sizes are in bytes."""

    claimed: int  # how many shares the threads have taken
    scratch: int
    left: int
    right: int
    out: int  # or the windows
    highs: int
    lows: int
    is_grouped: int  # then a `GroupedJob` follows, and this stands for one product for each group
    write: int  # the function of a `Deferred` weight, or 0
    write_context: int
    # The rest depends on shapes and strides alone.
    mode: int
    pairing: int  # 1 if a packed word holds two k, so it is the shift from k to words
    packs_left: int
    rows: int
    inner: int
    columns: int
    left_row: int
    left_k: int
    left_size: int
    right_k: int
    right_column: int
    right_size: int
    out_row: int
    out_size: int
    steps: int
    step_count: int
    share_rows: int
    share_columns: int
    block_rows: int
    block_columns: int
    group_length: int  # in words
    stack_bytes: int  # between two tiles' stacks; 0 if one is done before the next begins
    share_bytes: int  # of scratch, which holds the panels first, and then these four
    slab_at: int
    turned_at: int
    written_at: int  # the piece of a `Deferred` weight that is being multiplied
    stacks_at: int


class GroupedJob(NamedTuple):
    """Products of one shape, but for their tokens. A thread takes some columns of one at a time."""

    workers: int  # how many threads have come
    worker_bytes: int  # of scratch: a job, its steps, and from `buffers_at` on its buffers
    buffers_at: int
    bounds: int
    products: int
    chunks: int  # a sum's terms in each group; 0 where the tokens are rows, not K
    parts: int
    jobs: int  # pairs of the most tokens that a job takes, and its address
    left_token: int
    right_group: int
    right_part: int
    out_group: int
    out_part: int


def _reader(record: Any) -> Any:
    kind = numba.types.NamedUniTuple(numba.int64, len(record._fields), record)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = [read(builder, arguments[0], I64, 8 * i) for i in range(len(kind))]
        return context.make_tuple(builder, kind, words)

    return intrinsic(lambda _, address: (kind(numba.int64), generate))


read_job, read_groups = _reader(Job), _reader(GroupedJob)
