"""float32 logits from bfloat16 operands, by the instruction that multiplies those in pairs.

torch's own product uses it too, but rounds its result: a logit of 20 may then be off by 0.06.
Importing this needs `HAS_PAIRS`.
"""

from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from .._common import simd
from .._common.jobs import block_buffer, run_job
from .._runtime import llvm
from .._runtime.jit import native_kernel
from .._runtime.llvm import F32, I64, operation
from .._runtime.memory import claim, get_int

# The fields of a job. Strides are in bytes.
TOKENS, IDS, PAIRS, PANELS, WEIGHT, WEIGHT_STRIDE, OUT, OUT_STRIDE = range(1, 9)

_PANEL_TOKENS = 16
_PANEL = ir.VectorType(F32, _PANEL_TOKENS)  # a pair of bfloat16 lies where a float32 would
_IDS_AT_ONCE = 8  # more rows of a wide weight would evict each other from the L1 cache
_TASK_IDS = 32  # two cache lines of each token's logits


def project(hidden: Tensor, weight: Tensor, out: Tensor) -> None:
    """Writes `hidden @ weight.T`. The width is even, and `weight`'s columns are adjacent."""
    # Tokens lie along the lanes, so that the far larger operand is read where it is, only once.
    padded = torch.nn.functional.pad(hidden, (0, 0, 0, -len(hidden) % _PANEL_TOKENS))
    pairs = padded.contiguous().view(torch.int32)
    panels = pairs.unflatten(0, (-1, _PANEL_TOKENS)).mT.contiguous()
    run_job(
        *(_project_job, -(-len(weight) // _TASK_IDS), weight.numel()),
        *(len(hidden), len(weight), pairs.shape[1], panels),
        *(weight, 2 * weight.stride(0), out, 4 * out.stride(0)),
    )


@operation()
def _multiply(b: Any, out: Any, panel: Any, pairs: Any, first: Any, stride: Any, ids: Any) -> None:
    """Stores `[_IDS_AT_ONCE, _PANEL_TOKENS]` sums, for the weight's rows from `first` on."""
    # The weight may end after `ids` rows. The first then stands in, and its sums go unused.
    rows = [
        b.select(b.icmp_signed("<", I64(i), ids), b.add(first, b.mul(stride, I64(i))), first)
        for i in range(_IDS_AT_ONCE)
    ]
    following = b.add(first, b.mul(stride, I64(_IDS_AT_ONCE)))
    sums = [cgutils.alloca_once_value(b, _PANEL(None)) for _ in rows]
    with llvm.loop(b, I64(0), pairs) as k:
        # With few tokens the weight's way from memory sets the pace, so its next rows start now.
        llvm.prefetch(b, b.add(following, b.mul(k, I64(4 * _IDS_AT_ONCE))), 2)
        tokens = llvm.read(b, panel, _PANEL, b.mul(k, I64(4 * _PANEL_TOKENS)))
        for row, total in zip(rows, sums, strict=True):
            pair = llvm.splat(b, llvm.read(b, row, F32, b.mul(k, I64(4))), _PANEL_TOKENS)
            b.store(llvm.add_pairs(b, tokens, pair, b.load(total)), total)
    for i, total in enumerate(sums):
        llvm.write(b, out, b.load(total), 4 * _PANEL_TOKENS * i)


@native_kernel
def _project_job(job: int) -> None:
    pairs = get_int(job, PAIRS)
    stride = get_int(job, WEIGHT_STRIDE)
    out_stride = get_int(job, OUT_STRIDE)
    sums = block_buffer()
    while True:
        first_id = claim(job, 0) * _TASK_IDS
        ids = min(_TASK_IDS, get_int(job, IDS) - first_id)
        if ids <= 0:
            return
        for start in range(0, get_int(job, TOKENS), _PANEL_TOKENS):
            tokens = min(_PANEL_TOKENS, get_int(job, TOKENS) - start)
            panel = get_int(job, PANELS) + 4 * pairs * start
            out = get_int(job, OUT) + start * out_stride + 4 * first_id
            # The logits' lines arrive while the sums are worked out.
            for token in range(tokens):
                simd.prefetch(out + token * out_stride)
                simd.prefetch(out + token * out_stride + 64)
            for i in range(0, ids, _IDS_AT_ONCE):
                rows = get_int(job, WEIGHT) + (first_id + i) * stride
                _multiply(sums + 4 * _PANEL_TOKENS * i, panel, pairs, rows, stride, ids - i)
            for token in range(tokens):
                for i in range(ids):
                    logit = simd.get_float(sums, _PANEL_TOKENS * i + token)
                    simd.set_float(out + token * out_stride, i, logit)
