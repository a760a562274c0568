"""The convolution on a CPU. A task is a run of channels in one tree.

A segment is staged below the `size - 1` rows that come before it, so row `t + tap` of that window
is what token `t` multiplies by that tap.
"""

from typing import Any

from torch import Tensor

from ..._runtime import llvm
from ..._runtime.exp import emit_clamped_exp
from ..._runtime.jit import helper
from ..._runtime.llvm import FLOAT32
from ..._runtime.memory import copy_bytes
from ..._runtime.vectors import add, fma, multiply, same_type
from ..cpu_tools import (
    FLOAT,
    VECTOR,
    JobLayout,
    claim_scratch,
    claim_task,
    clear,
    get_index,
    load,
    padded,
    row_at,
    segment_field,
    segment_rows,
    stage,
    stage_row,
    store,
    tree_segments,
    unstage,
    unstage_row,
)
from ..order import SEGMENT
from ..segments import (
    CONTINUED,
    COUNT,
    FIRST_CHILD,
    FRESH,
    NEXT_SIBLING,
    PARENT,
    SOURCE,
    Segments,
)

# Wide enough to read memory in long runs, and narrow enough for a window to stay in the cache.
_CHANNELS = 512
_JOB = JobLayout("groups channels parts size buffer silu taps states terms", "x out d_out d_x")
_job_at = _JOB.at
# Scratch memory begins with these buffers. The gradients that segments hand up follow.
_BUFFERS = _TAPS, _WINDOW, _OUTS, _D_WINDOW, _D_TAPS = range(5)
_BUFFER_COUNT = len(_BUFFERS)


def forward(x: Tensor, taps: Tensor, segments: Segments, states: Tensor, silu: bool) -> Tensor:
    out = x.new_empty(x.shape)
    _run(_forward, x, taps, segments, silu, states=states, out=out)
    return out


def backward(
    x: Tensor, taps: Tensor, d_out: Tensor, segments: Segments, silu: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and each segment's term of that of `taps`."""
    d_x = x.new_empty(x.shape)
    terms = taps.new_empty(len(segments.table), *taps.shape)
    _run(_backward, x, taps, segments, silu, d_out=d_out, d_x=d_x, terms=terms)
    return d_x, terms


def _run(kernel: Any, x: Tensor, taps: Tensor, segments: Segments, silu: bool, **more: Any) -> None:
    _, groups, channels = x.shape
    size = len(taps) - 1
    parts = -(-channels // _CHANNELS)
    row = _CHANNELS * FLOAT
    buffer = (SEGMENT + size) * row
    _JOB.run(
        kernel,
        segments,
        groups * parts,
        x.numel() * 8 * size,  # staging and SiLU cost more than the taps do
        _BUFFER_COUNT * buffer + segments.most_in_a_tree * (size - 1) * row,
        groups=groups,
        channels=channels,
        parts=parts,
        size=size,
        buffer=buffer,
        silu=silu,
        taps=taps,
        x=x,
        **more,
    )


def _emit_sigmoid(b: Any, x: Any) -> Any:
    e = emit_clamped_exp(b, b.fneg(llvm.vector_call(b, "fabs", x)))
    one = llvm.like(x, 1.0)
    return b.fdiv(b.select(b.fcmp_ordered("<", x, llvm.like(x, 0.0)), e, one), b.fadd(e, one))


_sigmoid = same_type(_emit_sigmoid)


@same_type
def _silu_slope(b: Any, x: Any) -> Any:
    sigmoid = _emit_sigmoid(b, x)
    return llvm.fma(b, b.fmul(x, sigmoid), b.fsub(llvm.like(x, 1.0), sigmoid), sigmoid)


@helper
def _task(job: Any, task: int) -> tuple[int, int, int, int]:
    """Its tree, its group, its first channel in that group, and how many it has."""
    tree, part = divmod(task, job.groups * job.parts)
    column = part % job.parts * _CHANNELS
    return tree, part // job.parts, column, min(_CHANNELS, job.channels - column)


@helper
def _float_row(job: Any, tensor: int, row: int, group: int, column: int) -> int:
    """In a contiguous float32 tensor of `[rows, groups, channels]`."""
    return tensor + ((row * job.groups + group) * job.channels + column) * FLOAT


@helper
def _stage_taps(job: Any, scratch: int, group: int, column: int, width: int) -> None:
    for tap in range(job.size + 1):
        row = _float_row(job, job.taps, tap, group, column)
        stage_row(scratch + _TAPS * job.buffer + tap * padded(width), row, width, FLOAT32)


@helper
def _weighted_sum(taps: int, window: int, count: int, size: int) -> Any:
    total = load(taps + count * size)
    for at in range(0, count * size, size):
        total = fma(load(taps + at), load(window + at), total)
    return total


def _forward(address: int) -> None:
    job = _job_at(address)
    scratch = claim_scratch(job, address)
    window = scratch + _WINDOW * job.buffer
    tail = job.size - 1
    while scratch:
        task = claim_task(address)
        if task >= job.tasks:
            return
        tree, group, column, width = _task(job, task)
        size = padded(width)
        root, stop = tree_segments(job, tree)
        for segment in range(root, stop):
            start, length = segment_rows(job, segment)
            end = start + length
            source = segment_field(job, segment, SOURCE)
            if start < end and source != CONTINUED:
                _stage_taps(job, scratch, group, column, width)
                for back in range(tail):
                    if source == FRESH:
                        clear(window + back * size, size)
                    else:
                        row = _float_row(job, job.states, source * tail + back, group, column)
                        stage_row(window + back * size, row, width, FLOAT32)
            # A decoding step has one segment for a sequence, however long.
            for first in range(start, end, SEGMENT):
                _forward_rows(job, scratch, first, min(SEGMENT, end - first), group, column, width)


@helper
def _forward_rows(
    job: Any, scratch: int, first: int, count: int, group: int, column: int, width: int
) -> None:
    taps = scratch + _TAPS * job.buffer
    window = scratch + _WINDOW * job.buffer
    outs = scratch + _OUTS * job.buffer
    tail = job.size - 1
    size = padded(width)
    stage(window + tail * size, job.x, row_at(job.x, first, group, 0, column), count, width)
    for t in range(count):
        for at in range(0, size, VECTOR):
            total = _weighted_sum(taps + at, window + t * size + at, job.size, size)
            store(outs + t * size + at, multiply(total, _sigmoid(total)) if job.silu else total)
        save = get_index(job.saves, first + t)
        for back in range(tail if save >= 0 else 0):
            row = _float_row(job, job.states, save * tail + back, group, column)
            unstage_row(window + (t + 1 + back) * size, row, width, FLOAT32)
    unstage(outs, job.out, row_at(job.out, first, group, 0, column), count, width)
    for back in range(tail):
        copy_bytes(window + back * size, window + (count + back) * size, size)


def _backward(address: int) -> None:
    job = _job_at(address)
    scratch = claim_scratch(job, address)
    while scratch:
        task = claim_task(address)
        if task >= job.tasks:
            return
        tree, group, column, width = _task(job, task)
        _stage_taps(job, scratch, group, column, width)
        root, end = tree_segments(job, tree)
        for segment in range(end - 1, root - 1, -1):
            _stage_window(job, scratch, segment, group, column, width)
            _backward_segment(job, scratch, root, segment, group, column, width)


@helper
def _stage_window(
    job: Any, scratch: int, segment: int, group: int, column: int, width: int
) -> None:
    """Stage a segment's rows, and the ancestors before them, which may lie in several others."""
    window = scratch + _WINDOW * job.buffer
    size = padded(width)
    missing = job.size - 1 + segment_field(job, segment, COUNT)
    while missing and segment >= 0:
        first, count = segment_rows(job, segment)
        taken = min(count, missing)
        missing -= taken
        start = row_at(job.x, first + count - taken, group, 0, column)
        stage(window + missing * size, job.x, start, taken, width)
        segment = segment_field(job, segment, PARENT)
    clear(window, missing * size)


@helper
def _backward_segment(
    job: Any, scratch: int, root: int, segment: int, group: int, column: int, width: int
) -> None:
    first, count = segment_rows(job, segment)
    taps = scratch + _TAPS * job.buffer
    window = scratch + _WINDOW * job.buffer
    d_outs = scratch + _OUTS * job.buffer
    d_window = scratch + _D_WINDOW * job.buffer
    d_taps = scratch + _D_TAPS * job.buffer
    handed_up = scratch + _BUFFER_COUNT * job.buffer
    size = padded(width)
    tail = (job.size - 1) * size
    stage(d_outs, job.d_out, row_at(job.d_out, first, group, 0, column), count, width)
    clear(d_taps, tail + 2 * size)
    clear(d_window, tail + count * size)
    # The window's last rows are the first of each child's.
    child = segment_field(job, segment, FIRST_CHILD)
    while child >= 0:
        for at in range(0, tail, VECTOR):
            place = d_window + count * size + at
            store(place, add(load(place), load(handed_up + (child - root) * tail + at)))
        child = segment_field(job, child, NEXT_SIBLING)
    for row in range((count - 1) * size, -1, -size):
        for at in range(0, size, VECTOR):
            grad = load(d_outs + row + at)
            if job.silu:
                total = _weighted_sum(taps + at, window + row + at, job.size, size)
                grad = multiply(grad, _silu_slope(total))
            for tap in range(at, tail + size, size):
                store(d_window + row + tap, fma(load(taps + tap), grad, load(d_window + row + tap)))
                store(d_taps + tap, fma(load(window + row + tap), grad, load(d_taps + tap)))
            d_bias = d_taps + tail + size + at
            store(d_bias, add(load(d_bias), grad))
    copy_bytes(handed_up + (segment - root) * tail, d_window, tail)
    unstage(d_window + tail, job.d_x, row_at(job.d_x, first, group, 0, column), count, width)
    for tap in range(job.size + 1):
        term = _float_row(job, job.terms, segment * (job.size + 1) + tap, group, column)
        unstage_row(d_taps + tap * size, term, width, FLOAT32)
