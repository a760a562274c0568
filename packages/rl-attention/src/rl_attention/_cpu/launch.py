"""From tensors to the kernels' jobs."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from .._backend import SavedQueries
from .._blocks import BlockSource
from .._order import PART
from .._runtime.llvm import DTYPE_CODES, HAS_PAIRS
from . import backward as backward_kernel
from . import few_rows
from . import forward as forward_kernel
from .job import ABSENT, TENSORS, compiled, describe, pack, run, word_of
from .simd import LANES
from .tiles import TILE, whole_vectors

# A task copies each key that it sees, which this many query rows repay. Their scores fit in L2.
TASK_ROWS = 192
# Fewer multiply-adds than this do not repay waking a thread.
_WORK_OF_A_THREAD = 1 << 16
_TASKS_OF_A_THREAD = 8  # with fewer, the last task keeps the other threads waiting


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _task_rows(module: ModuleType, rows: int) -> int:
    """A backward task also fetches and stores each key's gradients, which more rows repay."""
    if module is forward_kernel:
        return TASK_ROWS
    fitting = rows // (TASK_ROWS * _TASKS_OF_A_THREAD * torch.get_num_threads())
    return TASK_ROWS * min(max(fitting, 1), 3)


class _Launch:
    """A kernel with its tables and scratch memory, for tensors shaped like `q` and `v`."""

    def __init__(
        self,
        module: ModuleType,
        work: BlockSource,
        scale: float,
        q: Tensor,
        v: Tensor,
        paired: bool = False,
        is_step: bool = False,
    ) -> None:
        tokens, heads, head_dim = q.shape
        groups = v.shape[1]
        wide = _wide(q)
        members = heads // groups
        width = whole_vectors(max(head_dim, v.shape[2]))
        queries = max(1, _task_rows(module, tokens * heads) // members)
        blocks = self.blocks = work.blocks(queries)  # kept for its addresses
        rows = whole_vectors(blocks.most_queries * members)
        keys = whole_vectors(blocks.most_keys)
        self.tasks = blocks.count * groups
        worthwhile = 1 + tokens * heads * keys * width // _WORK_OF_A_THREAD
        # The forward kernel can split a few tasks by the parts of their keys. Each then needs an
        # area of scratch memory, as its phases run on several threads.
        splits = -(-keys // PART) if module is forward_kernel else 1
        self._workers = min(torch.get_num_threads(), self.tasks * splits, worthwhile)
        few = min(self.tasks, 4 * self._workers)
        # A decoding step may be refilled, and then have fewer tasks than it has room for.
        may_split = splits > 1 and (self.tasks == few or is_step)
        areas = max(self._workers, few if may_split else 0)
        size = 8 * (TILE + 3 * rows) + wide.itemsize * module.scratch_floats(rows, width, keys)
        self._scratch = q.new_empty(areas * size, dtype=torch.uint8)
        paired = paired and HAS_PAIRS and q.dtype == torch.bfloat16
        self._kernel = compiled(module.paired_kernel if paired else module.kernel, wide)
        key_rows = 0 if blocks.key_rows is None else blocks.key_rows.data_ptr()
        self._fields = (
            areas, self._scratch.data_ptr(), size, scale, blocks.queries.data_ptr(), blocks.count,
            blocks.table.data_ptr(), blocks.page_size, blocks.page_size + blocks.page_gap, key_rows,
            blocks.before, blocks.after, groups, members, rows,
        )  # fmt: skip

    def bind(
        self, stats: int, progress: int, *tensors: Tensor | None, direct_rows: int = 0
    ) -> None:
        """`tensors` are in the job's order. Those left out at its end are absent.

        A task of at most `direct_rows` reads its keys and values where they lie.
        """
        tensors += (None,) * (TENSORS - len(tensors))
        described = [field for x in tensors for field in (ABSENT if x is None else describe(x))]
        self.words = pack(self._workers, *self._fields, direct_rows, stats, progress, *described)

    def run(self) -> None:
        run(self._kernel, self.words, self)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    work: BlockSource,
    scale: float,
    for_backward: bool,
    paired: bool = False,
) -> tuple[Tensor, Tensor | None]:
    out = q.new_empty(*q.shape[:2], v.shape[2])
    # Each row's largest score, and 1 over its denominator.
    stats = q.new_empty((*q.shape[:2], 2), dtype=_wide(q)) if for_backward else None
    job = _Launch(forward_kernel, work, scale, q, v, paired)
    job.bind(0 if stats is None else stats.data_ptr(), 0, q, k, v, out, sinks)
    job.run()
    return out, stats


def backward(
    queries: SavedQueries,
    k: Tensor,
    v: Tensor,
    work: BlockSource,
    scale: float,
    of_q: bool,
    of_kv: bool,
    sinks: Tensor | None = None,
    paired: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradients of `q`, `k`, `v` and any `sinks`. The others need only `stats` of those."""
    q, out, d_out, stats = queries
    job = _Launch(backward_kernel, work, scale, q, v, paired)
    dq = q.new_empty(q.shape) if of_q else None
    # Tasks hand their chains on through these, which half precision would round each time.
    dk, dv = (x.new_zeros(x.shape, dtype=_wide(x)) if of_kv else None for x in (k, v))
    d_sinks = None if sinks is None else stats.new_empty(sinks.shape)
    stats = stats.contiguous()
    progress = q.new_zeros(job.tasks, dtype=torch.int64)
    job.bind(stats.data_ptr(), progress.data_ptr(), q, k, v, out, sinks, d_out, dq, dk, dv, d_sinks)
    job.run()
    return dq, *(None if x is None else x.to(k.dtype) for x in (dk, dv)), d_sinks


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
    from .store import store  # which training need not compile

    job = _Launch(forward_kernel, work, scale, q, v, is_step=True)
    shape = *q.shape[:2], v.shape[2]
    is_plain = (
        DTYPE_CODES[q.dtype] in few_rows.DTYPES
        and q.shape[2] % few_rows.WIDTH_STEP == v.shape[2] % few_rows.WIDTH_STEP == 0
        and job.blocks.page_size % LANES == 0
    )
    tensors = q, stored, stored[..., : v.shape[2]], q.new_empty(shape), sinks
    job.bind(0, 0, *tensors, direct_rows=few_rows.MOST_ROWS * is_plain)
    words = job.words
    q_word, k_word, v_word, out_word, sinks_word = map(word_of, ("q", "k", "v", "out", "sinks"))

    def attend(
        q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        out = q.new_empty(shape)
        # This runs for every layer of every decoding step, so it changes only the addresses.
        words[q_word] = q.data_ptr()
        words[out_word] = out.data_ptr()
        words[k_word] = keys.data_ptr()
        words[v_word] = values.data_ptr()
        if sinks is not None:
            words[sinks_word] = sinks.data_ptr()
        store(k, v, keys, values, slots, job.blocks)
        job.run()
        return out

    return attend
