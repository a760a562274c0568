"""The scan on a CPU. A task is one group of heads in one tree.

A block of a state is `LANES` of its columns, which stay in the first cache for a whole segment.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ..._runtime import llvm
from ..._runtime.exp import clamped_exp
from ..._runtime.jit import helper
from ..._runtime.vectors import add, fma, lane_sum, multiply, same_type, subtract
from ..cpu_tools import (
    FLOAT,
    VECTOR,
    JobLayout,
    add_scaled,
    claim_scratch,
    claim_task,
    clear,
    get_float,
    get_index,
    load,
    padded,
    row_at,
    segment_field,
    segment_rows,
    set_float,
    stage,
    store,
    tree_segments,
    unstage,
    zeros,
)
from ..order import CHAINS, LANES, NEGLIGIBLE, NORM_EPS, SEGMENT, round_up
from ..segments import (
    CONTINUED,
    FIRST_CHILD,
    FRESH,
    NEXT_SIBLING,
    PARENT,
    SOURCE,
    Segments,
)
from .inputs import GATES, LOG_DECAY, SKIP, STRENGTH, ScanInputs

_JOB = JobLayout(
    "tokens groups members key_dim value_dim key_rows value_rows buffer is_delta gates states "
    "errors d_gates d_keys d_recalls",
    "q k v out d_out d_q d_k d_v",
)
_job_at = _JOB.at
_GATE_COUNT = len(GATES)
# Scratch memory begins with these buffers, each for a segment's staged rows. States follow.
_BUFFERS = _QS, _KS, _VS, _OUTS, _WRITTEN, _D_WRITTEN, _D_QS, _D_HEAD, _DECAYS, _NORMS = range(10)
_BUFFER_COUNT = len(_BUFFERS)


def forward(
    inputs: ScanInputs, segments: Segments, states: Tensor, is_delta: bool, keeps_errors: bool
) -> tuple[Tensor, Tensor | None]:
    """The output, and the errors if the backward pass needs them."""
    out = inputs.v.new_empty(inputs.v.shape)
    errors = _staged_like(inputs.v) if keeps_errors else None
    size = inputs.v.shape[2] * states.shape[2:].numel() * FLOAT
    _run(_forward, inputs, segments, is_delta, size, states=states, errors=errors, out=out)
    return out, errors


def backward(
    inputs: ScanInputs, errors: Tensor | None, d_out: Tensor, segments: Segments, is_delta: bool
) -> ScanInputs:
    grads = ScanInputs(*(x.new_empty(x.shape) for x in inputs))
    key_dim, value_dim = inputs.k.shape[2], inputs.v.shape[3]
    both_ways = sum(
        round_up(rows, CHAINS) * round_up(columns, LANES)
        for rows, columns in ((key_dim, value_dim), (value_dim, key_dim))
    )
    _run(
        _backward,
        inputs,
        segments,
        is_delta,
        segments.most_in_a_tree * inputs.v.shape[2] * both_ways * FLOAT,
        errors=errors,
        d_out=d_out,
        d_keys=_staged_like(inputs.k),
        d_recalls=_staged_like(inputs.v) if is_delta else None,
        **{f"d_{name}": grad for name, grad in grads._asdict().items()},
    )
    return grads


def _staged_like(x: Tensor) -> Tensor:
    """With each head's tokens together, as a task goes through them."""
    shape = *x.shape[1:-1], len(x), round_up(x.shape[-1], LANES)
    return x.new_empty(shape, dtype=torch.float32)


def _run(
    kernel: Any, inputs: ScanInputs, segments: Segments, is_delta: bool, size: int, **more: Any
) -> None:
    tokens, groups, members, value_dim = inputs.v.shape
    key_dim = inputs.k.shape[2]
    buffer = SEGMENT * round_up(max(key_dim, value_dim), LANES) * FLOAT
    _JOB.run(
        kernel,
        segments,
        groups,
        inputs.v.numel() * key_dim,
        _BUFFER_COUNT * buffer + size,
        tokens=tokens,
        groups=groups,
        members=members,
        key_dim=key_dim,
        value_dim=value_dim,
        key_rows=round_up(key_dim, CHAINS),
        value_rows=round_up(value_dim, CHAINS),
        buffer=buffer,
        is_delta=is_delta,
        **inputs._asdict(),
        **more,
    )


@helper
def _read(block: int, rows: int, probe: int) -> Any:
    """`probe @ block`."""
    length = rows // CHAINS
    total = zeros()
    for chain in range(CHAINS // 2):
        # A pair at once, since one chain alone would wait for each of its multiply-adds.
        one = other = zeros()
        for row in range(chain * length, (chain + 1) * length):
            later = row + 2 * length
            one = add_scaled(one, get_float(probe, row), load(block + row * VECTOR))
            other = add_scaled(other, get_float(probe, later), load(block + later * VECTOR))
        total = add(total, add(one, other))
    return total


@helper
def _update(
    target: int, source: int, rows: int, decay: float32, left: int, right: Any, probe: int
) -> Any:
    """Set `target = decay * source + outer(left, right)`, and return `probe @ target`."""
    length = rows // CHAINS
    earlier = later = zeros()
    for chain in range(CHAINS):
        total = zeros()
        for row in range(chain * length, (chain + 1) * length):
            x = multiply(load(source + row * VECTOR), decay)
            x = add_scaled(x, get_float(left, row), right)
            store(target + row * VECTOR, x)
            total = add_scaled(total, get_float(probe, row), x)
        # The two take turns, so the first chain joins the third, and the second the fourth.
        earlier, later = later, add(earlier, total)
    return add(earlier, later)


@helper
def _add_outer(block: int, rows: int, left: int, right: Any) -> None:
    for row in range(rows):
        at = block + row * VECTOR
        store(at, add_scaled(load(at), get_float(left, row), right))


@helper
def _column_products(one: int, other: int, rows: int) -> Any:
    """The dot product of each column of one block with the same column of another."""
    length = rows // CHAINS * VECTOR
    earlier = later = zeros()
    for chain in range(CHAINS):
        total = zeros()
        for at in range(chain * length, (chain + 1) * length, VECTOR):
            total = fma(load(one + at), load(other + at), total)
        earlier, later = later, add(earlier, total)
    return add(earlier, later)


@helper
def _dot(x: int, y: int, size: int) -> float32:
    total = zeros()
    for at in range(0, size, VECTOR):
        total = fma(load(x + at), load(y + at), total)
    return lane_sum(total)


@helper
def _scale(target: int, source: int, size: int, factor: float32) -> None:
    for at in range(0, size, VECTOR):
        store(target + at, multiply(load(source + at), factor))


@helper
def _add_to(target: int, source: int, size: int) -> None:
    for at in range(0, size, VECTOR):
        store(target + at, add(load(target + at), load(source + at)))


@same_type
def _flushed(b: Any, x: Any) -> Any:
    is_small = b.fcmp_ordered("<", llvm.vector_call(b, "fabs", x), llvm.like(x, NEGLIGIBLE))
    return b.select(is_small, llvm.like(x, 0.0), x)


@helper
def _gate_index(job: Any, token: int, head: int, gate: int) -> int:
    return (token * job.groups * job.members + head) * _GATE_COUNT + gate


@helper
def _gate(job: Any, token: int, head: int, gate: int) -> float32:
    return get_float(job.gates, _gate_index(job, token, head, gate))


@helper
def _output_scale(job: Any) -> float32:
    return float32(1) / np.sqrt(float32(job.key_dim)) if job.is_delta else float32(1)


@helper
def _stage_keys(job: Any, scratch: int, group: int, first: int, count: int) -> None:
    """Stage the queries and the keys. `_NORMS` gets what each was multiplied by."""
    size = padded(job.key_dim)
    for buffer, rows in ((_QS, job.q), (_KS, job.k)):
        staged = scratch + buffer * job.buffer
        stage(staged, rows, row_at(rows, first, group, 0, 0), count, job.key_dim)
        for t in range(count if job.is_delta else 0):
            row = staged + t * size
            factor = float32(1) / np.sqrt(_dot(row, row, size) + float32(NORM_EPS))
            _scale(row, row, size, factor)
            set_float(scratch + _NORMS * job.buffer, 2 * t + buffer, factor)


@helper
def _stage_head(job: Any, scratch: int, head: int, first: int, count: int) -> None:
    """Stage the values and the decays."""
    start = row_at(job.v, first, head // job.members, head % job.members, 0)
    stage(scratch + _VS * job.buffer, job.v, start, count, job.value_dim)
    for t in range(count):
        decay = clamped_exp(_gate(job, first + t, head, LOG_DECAY))
        set_float(scratch + _DECAYS * job.buffer, t, decay)


def _forward(address: int) -> None:
    job = _job_at(address)
    scratch = claim_scratch(job, address)
    while scratch:
        task = claim_task(address)
        if task >= job.tasks:
            return
        tree, group = divmod(task, job.groups)
        root, stop = tree_segments(job, tree)
        for segment in range(root, stop):
            start, length = segment_rows(job, segment)
            end = start + length
            # A decoding step has one segment for a sequence, however long.
            for first in range(start, end, SEGMENT):
                count = min(SEGMENT, end - first)
                source = segment_field(job, segment, SOURCE) if first == start else CONTINUED
                _stage_keys(job, scratch, group, first, count)
                for head in range(group * job.members, (group + 1) * job.members):
                    _forward_head(job, scratch, head, first, count, source)


@helper
def _forward_head(job: Any, scratch: int, head: int, first: int, count: int, source: int) -> None:
    _stage_head(job, scratch, head, first, count)
    key_size = padded(job.key_dim)
    size = padded(job.value_dim)
    state_size = job.key_rows * size
    slot_size = job.groups * job.members * state_size
    scale = _output_scale(job)
    slot = get_index(job.saves, first - 1) if source == CONTINUED else source
    outs = scratch + _OUTS * job.buffer
    for column in range(0, size, VECTOR):
        # A state that is saved goes straight to its slot, and is read from there next.
        saved = job.states + head * state_size + column * job.key_rows
        unsaved = scratch + _BUFFER_COUNT * job.buffer
        unsaved += head % job.members * state_size + column * job.key_rows
        block = unsaved if slot < 0 else saved + slot * slot_size
        if source == FRESH:
            clear(block, job.key_rows * VECTOR)
        for t in range(count):
            token = first + t
            q = scratch + _QS * job.buffer + t * key_size
            k = scratch + _KS * job.buffer + t * key_size
            decay = get_float(scratch + _DECAYS * job.buffer, t)
            error = v = load(scratch + _VS * job.buffer + t * size + column)
            if job.is_delta:
                error = subtract(v, multiply(_read(block, job.key_rows, k), decay))
            if job.errors:
                store(job.errors + (head * job.tokens + token) * size + column, error)
            written = multiply(error, _gate(job, token, head, STRENGTH))
            save = get_index(job.saves, token)
            target = unsaved if save < 0 else saved + save * slot_size
            out = multiply(_update(target, block, job.key_rows, decay, k, written, q), scale)
            store(outs + t * size + column, add_scaled(out, _gate(job, token, head, SKIP), v))
            block = target
    start = row_at(job.out, first, head // job.members, head % job.members, 0)
    unstage(outs, job.out, start, count, job.value_dim)


def _backward(address: int) -> None:
    job = _job_at(address)
    scratch = claim_scratch(job, address)
    while scratch:
        task = claim_task(address)
        if task >= job.tasks:
            return
        tree, group = divmod(task, job.groups)
        root, end = tree_segments(job, tree)
        heads = range(group * job.members, (group + 1) * job.members)
        size = padded(job.key_dim)
        for segment in range(end - 1, root - 1, -1):
            first, count = segment_rows(job, segment)
            _stage_keys(job, scratch, group, first, count)
            clear(job.d_keys + (group * job.tokens + first) * size, count * size)
            for head in heads:
                _stage_gradients(job, scratch, head, first, count)
                _sweep_values(job, scratch, head, root, segment)
                _sweep_keys(job, scratch, head, root, segment)
                _finish_values(job, scratch, head, first, count)
        for segment in range(root, end):
            first, count = segment_rows(job, segment)
            _stage_keys(job, scratch, group, first, count)
            clear(scratch + _D_QS * job.buffer, count * size)
            for head in heads:
                _stage_gradients(job, scratch, head, first, count)
                _sweep_queries(job, scratch, head, root, segment)
            d_keys = job.d_keys + (group * job.tokens + first) * size
            _finish_keys(job, scratch, _QS, scratch + _D_QS * job.buffer, job.d_q, group, segment)
            _finish_keys(job, scratch, _KS, d_keys, job.d_k, group, segment)


@helper
def _errors(job: Any, scratch: int, head: int, first: int) -> int:
    if job.is_delta:
        return job.errors + (head * job.tokens + first) * padded(job.value_dim)
    return scratch + _VS * job.buffer


@helper
def _stage_gradients(job: Any, scratch: int, head: int, first: int, count: int) -> None:
    """Also stage what each token wrote, and in `_OUTS` the gradient of what it read."""
    _stage_head(job, scratch, head, first, count)
    size = padded(job.value_dim)
    d_reads = scratch + _OUTS * job.buffer
    start = row_at(job.d_out, first, head // job.members, head % job.members, 0)
    stage(d_reads, job.d_out, start, count, job.value_dim)
    if job.is_delta:
        _scale(d_reads, d_reads, count * size, _output_scale(job))
    errors = _errors(job, scratch, head, first)
    for t in range(count):
        written = scratch + _WRITTEN * job.buffer + t * size
        _scale(written, errors + t * size, size, _gate(job, first + t, head, STRENGTH))


@helper
def _segment_state(job: Any, scratch: int, head: int, index: int, is_transposed: bool) -> int:
    """Where the `index`th segment of a tree has a matrix for this head."""
    upright = job.key_rows * padded(job.value_dim)
    both = upright + job.value_rows * padded(job.key_dim)
    place = (index * job.members + head % job.members) * both + (upright if is_transposed else 0)
    return scratch + _BUFFER_COUNT * job.buffer + place


@helper
def _add_children(
    job: Any, scratch: int, head: int, root: int, segment: int, is_transposed: bool, size: int
) -> int:
    """Start a segment's gradient of the state as the sum of its children's, in their order."""
    state = _segment_state(job, scratch, head, segment - root, is_transposed)
    clear(state, size)
    child = segment_field(job, segment, FIRST_CHILD)
    while child >= 0:
        _add_to(state, _segment_state(job, scratch, head, child - root, is_transposed), size)
        child = segment_field(job, child, NEXT_SIBLING)
    return state


@helper
def _hand_up(block: int, rows: int, decay: float32) -> None:
    """Each token's decay waited for the update of the one before it, so the first's is left."""
    for at in range(block, block + rows * VECTOR, VECTOR):
        store(at, _flushed(multiply(load(at), decay)))


@helper
def _sweep_values(job: Any, scratch: int, head: int, root: int, segment: int) -> None:
    """The gradients of what each token wrote, and of what it recalled."""
    first, count = segment_rows(job, segment)
    key_size = padded(job.key_dim)
    size = padded(job.value_dim)
    state = _add_children(job, scratch, head, root, segment, False, job.key_rows * size)
    for column in range(0, size, VECTOR):
        block = state + column * job.key_rows
        decay = float32(1)
        for t in range(count - 1, -1, -1):
            q = scratch + _QS * job.buffer + t * key_size
            k = scratch + _KS * job.buffer + t * key_size
            d_read = load(scratch + _OUTS * job.buffer + t * size + column)
            d_written = _update(block, block, job.key_rows, decay, q, d_read, k)
            store(scratch + _D_WRITTEN * job.buffer + t * size + column, d_written)
            if job.is_delta:
                d_recall = multiply(d_written, -_gate(job, first + t, head, STRENGTH))
                store(job.d_recalls + (head * job.tokens + first + t) * size + column, d_recall)
                _add_outer(block, job.key_rows, k, d_recall)
            decay = get_float(scratch + _DECAYS * job.buffer, t)
        _hand_up(block, job.key_rows, decay)


@helper
def _sweep_keys(job: Any, scratch: int, head: int, root: int, segment: int) -> None:
    """Add the keys' gradients through what they wrote."""
    first, count = segment_rows(job, segment)
    value_size = padded(job.value_dim)
    size = padded(job.key_dim)
    state = _add_children(job, scratch, head, root, segment, True, job.value_rows * size)
    d_keys = job.d_keys + (head // job.members * job.tokens + first) * size
    for column in range(0, size, VECTOR):
        block = state + column * job.value_rows
        decay = float32(1)
        for t in range(count - 1, -1, -1):
            d_read = scratch + _OUTS * job.buffer + t * value_size
            written = scratch + _WRITTEN * job.buffer + t * value_size
            at = t * size + column
            q = load(scratch + _QS * job.buffer + at)
            d_key = _update(block, block, job.value_rows, decay, d_read, q, written)
            store(d_keys + at, add(load(d_keys + at), d_key))
            if job.is_delta:
                d_recall = job.d_recalls + (head * job.tokens + first + t) * value_size
                _add_outer(block, job.value_rows, d_recall, load(scratch + _KS * job.buffer + at))
            decay = get_float(scratch + _DECAYS * job.buffer, t)
        _hand_up(block, job.value_rows, decay)


@helper
def _finish_values(job: Any, scratch: int, head: int, first: int, count: int) -> None:
    size = padded(job.value_dim)
    errors = _errors(job, scratch, head, first)
    d_values = scratch + _D_WRITTEN * job.buffer
    for t in range(count):
        v = scratch + _VS * job.buffer + t * size
        d_out = scratch + _OUTS * job.buffer + t * size  # unscaled wherever there is a skip
        d_v = d_values + t * size
        d_gates = job.d_gates + _gate_index(job, first + t, head, 0) * FLOAT
        set_float(d_gates, STRENGTH, _dot(errors + t * size, d_v, size))
        set_float(d_gates, SKIP, _dot(v, d_out, size))
        _scale(d_v, d_v, size, _gate(job, first + t, head, STRENGTH))
        set_float(d_gates, LOG_DECAY, _dot(v, d_v, size))  # until `_sweep_queries` takes it
        skip = _gate(job, first + t, head, SKIP)
        for at in range(0, size, VECTOR):
            store(d_v + at, add_scaled(load(d_v + at), skip, load(d_out + at)))
    start = row_at(job.d_v, first, head // job.members, head % job.members, 0)
    unstage(d_values, job.d_v, start, count, job.value_dim)


@helper
def _sweep_queries(job: Any, scratch: int, head: int, root: int, segment: int) -> None:
    """Add the queries' gradients, and the keys' through their recall. Finish the log decays'."""
    first, count = segment_rows(job, segment)
    value_size = padded(job.value_dim)
    size = padded(job.key_dim)
    d_keys = job.d_keys + (head // job.members * job.tokens + first) * size
    d_head = scratch + _D_HEAD * job.buffer
    # This holds the gradient that left the segment. Once that is read, the state takes its place.
    state = _segment_state(job, scratch, head, segment - root, True)
    before = state
    parent = segment_field(job, segment, PARENT)
    if parent < 0:
        clear(state, job.value_rows * size)
    else:
        before = _segment_state(job, scratch, head, parent - root, True)
    products = zeros()
    for column in range(0, size, VECTOR):
        block = before + column * job.value_rows
        target = state + column * job.value_rows
        products = add(products, _column_products(block, target, job.value_rows))
        for t in range(count):
            d_read = scratch + _OUTS * job.buffer + t * value_size
            written = scratch + _WRITTEN * job.buffer + t * value_size
            decay = get_float(scratch + _DECAYS * job.buffer, t)
            at = t * size + column
            if job.is_delta:
                d_recall = job.d_recalls + (head * job.tokens + first + t) * value_size
                d_key = multiply(_read(block, job.value_rows, d_recall), decay)
                store(d_keys + at, add(load(d_keys + at), d_key))
            k = load(scratch + _KS * job.buffer + at)
            store(d_head + at, _update(target, block, job.value_rows, decay, written, k, d_read))
            block = target
    _add_to(scratch + _D_QS * job.buffer, d_head, count * size)
    d_log_decay = lane_sum(products)
    for t in range(count):
        index = _gate_index(job, first + t, head, LOG_DECAY)
        q = scratch + _QS * job.buffer + t * size
        change = get_float(job.d_gates, index) - _dot(q, d_head + t * size, size)
        set_float(job.d_gates, index, d_log_decay)
        d_log_decay += change


@helper
def _finish_keys(
    job: Any, scratch: int, buffer: int, grads: int, rows: Any, group: int, segment: int
) -> None:
    """Take the queries' or the keys' gradients back through their norm, and store them."""
    first, count = segment_rows(job, segment)
    size = padded(job.key_dim)
    for t in range(count if job.is_delta else 0):
        unit = scratch + buffer * job.buffer + t * size
        grad = grads + t * size
        along = _dot(unit, grad, size)
        factor = get_float(scratch + _NORMS * job.buffer, 2 * t + buffer)
        for at in range(0, size, VECTOR):
            across = add_scaled(load(grad + at), -along, load(unit + at))
            store(grad + at, multiply(across, factor))
    unstage(grads, rows, row_at(rows, first, group, 0, 0), count, job.key_dim)
