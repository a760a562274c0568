"""What each CPU thread does for a product: pack the operands, then walk the tiles.

Addresses and strides are in bytes, so a bare 4 is the size of a float32. "Turned" means transposed.
"""

from typing import Any

import numpy as np

from .._bins.cpu_compact import add_run
from .._runtime.jit import helper, native_kernel
from .._runtime.memory import claim, get_int, set_int
from . import cpu_jobs as jobs
from . import cpu_tiles as tiles
from .cpu_jobs import ADD, ADD_TERMS, JOB_BYTES, STEP_BYTES, STORE, STORE_TURNED, GroupedJob, Job
from .cpu_steps import ChainStep
from .cpu_tiles import LANES, PAIR, PANEL, ROWS, SLOT, SLOT_ROW

# Rows of the left operand that are packed, or whose outputs are turned, at a time.
SLAB = 48
_FIRST, _LENGTH, _SLOT, _RESUMES, _MERGES, _FINISHES, _OFFSET = range(len(ChainStep._fields))
_LEFT, _RIGHT, _OUT, _HIGHS, _LOWS, _ROWS, _COLUMNS, _STEPS, _STEP_COUNT, _STACK_BYTES = map(
    Job._fields.index,
    ("left", "right", "out", "highs", "lows", "rows", "columns", "steps", "step_count",
     "stack_bytes"),
)  # fmt: skip
_JOB_WORDS = len(Job._fields)
_MODE, _WRITE, _WRITE_CONTEXT = map(Job._fields.index, ("mode", "write", "write_context"))


@helper
def _copy(source: Any, shape: Any, to: int, to_row: int) -> None:
    """A matrix with any strides, to rows of words. `apart` is between the halves of a `PAIR`."""
    start, row, column, size, apart = source
    rows, columns = shape
    unit = 2 if size == PAIR else size
    whole_rows = rows
    whole_columns = columns // LANES * LANES
    if column == unit:
        for i in range(rows):
            for j in range(0, whole_columns, LANES):
                tiles.copy_vector(start + i * row + j * unit, size, apart, to + i * to_row + 4 * j)
    elif row == unit:
        whole_rows = rows // LANES * LANES
        for j in range(0, whole_columns, LANES):
            for i in range(0, whole_rows, LANES):
                first = start + i * unit + j * column
                tiles.copy_turned(first, column, size, apart, to + i * to_row + 4 * j, to_row)
    else:
        whole_rows = 0
    # Whatever the vectors did not cover goes number by number.
    for i in range(0 if whole_columns < columns else whole_rows, rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            tiles.copy_number(start + i * row + j * column, size, apart, to + i * to_row + 4 * j)


@helper
def _pack(operand: Any, shape: Any, pairing: int, to: int, to_row: int, is_left: bool) -> None:
    """Copy `shape`, which is `(rows or columns, k)`. A left operand's k runs along `to`'s rows."""
    start, outer, along, size = operand
    count, length = shape
    # Two k that lie side by side are a word already. An odd last k is widened, as if its partner
    # were zero.
    words = length >> pairing
    kind = (4 if along == 2 else PAIR) if pairing else size
    step = along << pairing
    for _ in range(1 + (length & pairing)):
        source = (start, outer, step, kind, along) if is_left else (start, step, outer, kind, along)
        _copy(source, (count, words) if is_left else (words, count), to, to_row)
        start += words * step
        to += words * (4 if is_left else to_row)
        words = 1
        kind = size


@helper
def _pack_right(job: Job, step: int, left_edge: int, right_edge: int, panels: int) -> None:
    """Copy one step's right operand into panels of `[k, columns]`, padded to whole vectors."""
    first = get_int(step, _FIRST)
    length = get_int(step, _LENGTH)
    offset = get_int(step, _OFFSET)
    pairing = job.pairing
    # Read in the order of memory.
    stretch = 8 << pairing if job.right_column == job.right_size else length
    for k in range(0, length, stretch):
        count = min(stretch, length - k)
        for column in range(left_edge, right_edge, PANEL):
            width = min(PANEL, right_edge - column)
            row = 4 * LANES * ((width + LANES - 1) // LANES)
            to = panels + 4 * (column - left_edge) * job.group_length
            to += (offset + k >> pairing) * row
            for i in range(count + pairing >> pairing if width % LANES else 0):
                tiles.clear_vector(to + (i + 1) * row - 4 * LANES)
            start = job.right + (first + k) * job.right_k + column * job.right_column
            operand = start, job.right_column, job.right_k, job.right_size
            _pack(operand, (width, count), pairing, to, row, np.bool_(False))


@helper
def _next_rows(job: Job, left: int, row: int) -> Any:
    """The lines of the left operand that a tile should prefetch, as `tiles.tile` takes them."""
    word = job.left_k << job.pairing
    if job.left_k == job.left_size:
        later = left + (SLAB if job.packs_left else ROWS) * job.left_row
        return later, word, job.left_row // 2 - word, job.left_row
    # One of the next slab's lines, at every other word. The slab's tiles take turns at the others.
    turn = row // ROWS
    turns = 2 << job.pairing
    line = (SLAB - row) * job.left_row + turn // turns * 64
    return left + line + turn % turns * job.left_k, word, 0, 2 * word


@helper
def _next_outputs(job: Job, place: int) -> Any:
    """The lines of its outputs, or of their counts, that a tile should prefetch: a row per 16 k."""
    first, pair = (job.highs, job.lows - job.highs) if job.mode == ADD_TERMS else (job.out, 0)
    return first + place, job.out_row // 16, PANEL // 4 - job.out_row // 16, pair


@helper
def _store(job: Job, source: int, source_row: int, shape: Any, row: int, column: int) -> None:
    """Hand over finished float32 sums, from `row` and `column` on, in the job's way."""
    height, width = shape
    for i in range(height):
        sums = source + i * source_row
        at = (row + i) * job.out_row + job.out_size * column
        if job.mode == ADD_TERMS:
            add_run(sums, width, job.out + at // 4, job.highs + at, job.lows + at)
        elif job.mode == ADD:
            tiles.add_floats(sums, width, job.out + at)
        else:
            tiles.store_floats(sums, width, job.out + at, job.out_size)


@helper
def _slab(job: Job, steps: Any, rows: Any, columns: Any, scratch: int, stack: int) -> None:
    """One group of steps, for up to `SLAB` rows against the packed panels."""
    top, bottom = rows
    left_edge, right_edge = columns
    pairing = job.pairing
    slab = scratch + job.slab_at
    first_row = job.left + top * job.left_row
    if job.write and job.mode == STORE_TURNED:
        written = scratch + job.written_at
        tiles.write_deferred(job.write, job.write_context, first_row, bottom - top, written)
        first_row = written
    left_row = 4 * (job.group_length + LANES) if job.packs_left else job.left_row
    turned, turned_row = scratch + job.turned_at, 4 * (job.block_columns + LANES)
    for step in range(steps[0], steps[1] if job.packs_left else 0, STEP_BYTES):
        start = first_row + get_int(step, _FIRST) * job.left_k
        operand = start, job.left_row, job.left_k, job.left_size
        to = slab + 4 * (get_int(step, _OFFSET) >> pairing)
        _pack(
            operand, (bottom - top, get_int(step, _LENGTH)), pairing, to, left_row, np.bool_(True)
        )
    ends = get_int(steps[1] - STEP_BYTES, _FINISHES) != 0
    writes = job.mode >= ADD_TERMS or (job.mode == STORE and ends)
    for row in range(top, bottom, ROWS):
        height = min(ROWS, bottom - row)
        for column in range(left_edge, right_edge, PANEL):
            width = min(PANEL, right_edge - column)
            vectors = (width + LANES - 1) // LANES
            panel = scratch + 4 * (column - left_edge) * job.group_length
            place = row * job.out_row + job.out_size * column
            for i in range(height if job.mode == ADD_TERMS else 0):
                tiles.prefetch(job.out + (place + i * job.out_row) // 4)
            for step in range(steps[0], steps[1], STEP_BYTES):
                offset = get_int(step, _OFFSET) >> pairing
                words = get_int(step, _LENGTH) + pairing >> pairing
                merges = get_int(step, _MERGES)
                left = first_row + (row - top) * job.left_row + get_int(step, _FIRST) * job.left_k
                # Each tile prefetches one thing: the next left rows, or the outputs that it will
                # write.
                if column == left_edge:
                    ahead = _next_rows(job, left, row - top)
                elif writes and step == steps[0]:
                    ahead = _next_outputs(job, place)
                else:
                    ahead = panel, 0, 0, 0
                if job.packs_left:
                    left = slab + (row - top) * left_row + 4 * offset
                slot = stack + get_int(step, _SLOT) * SLOT
                target, target_row = slot - merges * SLOT, SLOT_ROW
                finishes = get_int(step, _FINISHES) != 0
                is_whole = height == ROWS and width % LANES == 0 and job.out_size == 4
                if finishes and job.mode == STORE_TURNED:
                    target = turned + (row - top) * turned_row + 4 * (column - left_edge)
                    target_row = turned_row
                    finishes = False
                # A whole tile goes straight to the output. A partial one would overrun it.
                elif finishes and job.mode == STORE and is_whole:
                    target = job.out + place
                    target_row = job.out_row
                    finishes = False
                tiles.tile(
                    vectors, left, left_row, height, panel + 4 * LANES * vectors * offset, pairing,
                    words, ahead[0], ahead[1], ahead[2], ahead[3],
                    stack + job.stack_bytes, min(job.stack_bytes // words, 16),
                    slot, get_int(step, _RESUMES), merges, target, target_row,
                )  # fmt: skip
                if finishes:
                    _store(job, target, target_row, (height, width), row, column)
            stack += job.stack_bytes
    if job.mode == STORE_TURNED and ends:
        # `LANES` rows of the output at a time, through the slab, which is free again.
        for column in range(left_edge, right_edge, LANES):
            sums = turned + 4 * (column - left_edge)
            shape = min(LANES, right_edge - column), bottom - top
            _copy((sums, 4, turned_row, 4, 0), (LANES, shape[1]), slab, np.int64(4 * SLAB))
            _store(job, slab, np.int64(4 * SLAB), shape, column, top)


@helper
def _thin(job: Job, left_edge: int, right_edge: int, scratch: int) -> None:
    """A few rows, for which packing the right operand would cost more than the product."""
    pairing = job.pairing
    left, left_row = scratch + job.slab_at, 4 * ((job.inner >> pairing) + LANES)
    operand = job.left, job.left_row, job.left_k, job.left_size
    _pack(operand, (job.rows, job.inner), pairing, left, left_row, np.bool_(True))
    # The kernel comes in powers of two. The rows that fill them are zeros, since whatever lay
    # there might be subnormal, and so slow.
    height = 1
    while height < job.rows:
        height *= 2
    for at in range(job.rows * left_row, height * left_row, 4 * LANES):
        tiles.clear_vector(left + at)
    stack = scratch + job.stacks_at
    for edge in range(left_edge, right_edge, LANES):
        column = min(edge, job.columns - LANES)  # the last ones overlap, with equal results
        right = job.right + column * job.right_column
        ahead = right + LANES * job.right_column
        if job.write:
            ahead = scratch + job.written_at
            tiles.write_deferred(job.write, job.write_context, right, LANES, ahead)
            right = ahead
        elif edge + LANES >= right_edge:
            ahead = right  # the next ones are another thread's, and memory is what limits both
        for step in range(job.steps, job.steps + job.step_count * STEP_BYTES, STEP_BYTES):
            first = get_int(step, _FIRST)
            length = get_int(step, _LENGTH) * job.right_size
            merges = get_int(step, _MERGES)
            slot = stack + get_int(step, _SLOT) * SLOT
            tiles.thin_tile(
                height, left + 4 * (first >> pairing), left_row, right + first * job.right_size,
                job.right_column, PAIR if pairing else job.right_size, length // 4, ahead,
                slot, get_int(step, _RESUMES), merges, slot - merges * SLOT, 4 * LANES,
            )  # fmt: skip
            ahead += LANES * length
        _store(job, stack, np.int64(4 * LANES), (job.rows, LANES), np.int64(0), column)


@helper
def _rectangle(job: Job, rows: Any, edges: Any, scratch: int) -> None:
    """The outputs in these rows and between these columns."""
    top, bottom = rows
    left_edge, right_edge = edges
    if job.mode == jobs.STORE_THIN:
        _thin(job, left_edge, right_edge, scratch)
        return
    if job.write and job.mode == STORE:
        start = job.right + left_edge * job.right_column
        tiles.write_deferred(job.write, job.write_context, start, right_edge - left_edge, start)
    end = job.steps + job.step_count * STEP_BYTES
    for column in range(left_edge, right_edge, job.block_columns):
        columns = column, min(column + job.block_columns, right_edge)
        stacks_a_row = (columns[1] - column + PANEL - 1) // PANEL * job.stack_bytes
        for block in range(top, bottom, job.block_rows):
            block_end = min(block + job.block_rows, bottom)
            group = job.steps
            while group < end:
                step = group
                # A group of steps ends where the offset falls back to 0.
                while step == group or (step < end and get_int(step, _OFFSET)):
                    _pack_right(job, step, column, columns[1], scratch)
                    step += STEP_BYTES
                for row in range(block, block_end, SLAB):
                    stack = scratch + job.stacks_at + (row - block) // ROWS * stacks_a_row
                    slab = row, min(row + SLAB, block_end)
                    _slab(job, (group, step), slab, columns, scratch, stack)
                group = step


@helper
def _write_steps(own: int, bounds: int, chunks: int, most: int) -> None:
    """What `steps.table` would give for these chunks, behind the job at `own`."""
    step = own + JOB_BYTES
    offset = np.int64(0)
    is_carried = False
    for chunk in range(chunks):
        start, end = get_int(bounds, chunk), get_int(bounds, chunk + 1)
        for first in range(start, end, most):
            length = min(most, end - first)
            offset = offset if offset + length <= most else np.int64(0)
            resumes, finishes = np.int64(first > start), np.int64(first + length == end)
            zero = np.int64(0)
            for index, word in enumerate((first, length, zero, resumes, zero, finishes, offset)):
                set_int(step, index, word)
            step = step + STEP_BYTES
            offset = offset + length + length % 2
        is_carried |= end - start > most
    set_int(own, _STEPS, own + JOB_BYTES)
    set_int(own, _STEP_COUNT, (step - own - JOB_BYTES) // STEP_BYTES)
    set_int(own, _STACK_BYTES, get_int(own, _STACK_BYTES) if is_carried else 0)


@helper
def _write_group(job: Job, groups: GroupedJob, share: int, own: int) -> bool:
    """Puts a share's own job at `own`, unless its group has no token."""
    group = share // groups.parts
    part = share % groups.parts
    bounds = groups.bounds + 8 * group * max(groups.chunks, 1)
    first = get_int(bounds, 0)
    tokens = get_int(bounds, max(groups.chunks, 1)) - first
    pair = groups.jobs
    # The first plan that takes this many tokens. The last one takes any number.
    while get_int(pair, 0) < tokens:
        pair += 16
    for index in range(_JOB_WORDS):
        set_int(own, index, get_int(get_int(pair, 1), index))
    left = job.left + first * groups.left_token
    right = job.right + group * groups.right_group + part * groups.right_part
    place = group * groups.out_group + part * groups.out_part
    if groups.chunks:
        _write_steps(own, bounds, groups.chunks, job.group_length << job.pairing)
        set_int(own, _HIGHS, job.highs + place)
        set_int(own, _LOWS, job.lows + place)
    else:
        place += first * job.out_row
        is_turned = get_int(own, _MODE) == STORE_TURNED
        set_int(own, _COLUMNS if is_turned else _ROWS, tokens)
        left, right = (right, left) if is_turned else (left, right)
    set_int(own, _WRITE, job.write)
    set_int(own, _WRITE_CONTEXT, job.write_context)
    set_int(own, _LEFT, left)
    set_int(own, _RIGHT, right)
    set_int(own, _OUT, job.out + (place // 4 if job.mode == ADD_TERMS else place))
    return tokens > 0


@native_kernel
def work(address: int) -> None:
    """Takes shares of the outputs until none is left."""
    whole = jobs.read_job(address)
    own = 0
    across = (whole.columns + whole.share_columns - 1) // whole.share_columns
    while True:
        job = whole
        share = claim(address, 0)
        if whole.is_grouped:
            groups = jobs.read_groups(address + 8 * _JOB_WORDS)
            if share >= groups.products * groups.parts:
                return
            # A thread takes its scratch memory with its first share, and keeps it.
            own = own if own else whole.scratch + claim(address, _JOB_WORDS) * groups.worker_bytes
            if not _write_group(whole, groups, share, own):
                continue
            job = jobs.read_job(own)
            scratch = own + groups.buffers_at
            rows = np.int64(0), job.rows
            edges = np.int64(0), job.columns
        else:
            top, left_edge = share // across * job.share_rows, share % across * job.share_columns
            if top >= job.rows:
                return
            rows = top, min(top + job.share_rows, job.rows)
            edges = left_edge, min(left_edge + job.share_columns, job.columns)
            scratch = job.scratch + share * job.share_bytes
        _rectangle(job, rows, edges, scratch)
