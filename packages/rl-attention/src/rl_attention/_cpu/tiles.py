"""Moving a task's queries and keys between their tensors and its dense scratch matrices.

A task is one block of queries with one key-value head. Its rows are its tokens' query heads, token
by token. It meets its keys a tile at a time, and each tile a strip of rows at a time.
"""

from typing import Any

from .._runtime import vectors
from .._runtime.jit import helper
from .matrices import emit_product, read_row, transpose_square, write_row
from .simd import LANES, at, exp, int32s, store, vector

TILE = 64
STRIP = 48


@helper
def product(
    out: Any, out_row: int, left: Any, left_row: int, left_step: int,
    right: Any, right_row: int, rows: int, columns: int, steps: int, resume: bool,
) -> None:  # fmt: skip
    """`left @ right` as one chain for each element, which starts from `out` if it is to `resume`.

    The other integers before `rows` are strides. `columns` is a multiple of 16.
    """
    emit_product(
        out, out_row, left, left_row, left_step, right, right_row, rows, columns, steps, resume
    )


@helper
def whole_vectors(count: int) -> int:
    return (count + LANES - 1) & -LANES


@helper
def fill(out: Any, count: int, value: float) -> None:
    for index in range(0, count, LANES):
        store(out, index, vector(out, value))


@helper
def transpose(out: Any, tile: Any, keys: int, width: int, columns: int) -> None:
    """Turns the first `columns` of a tile whose rows are `width` long."""
    for key in range(0, keys, LANES):
        for column in range(0, columns, LANES):
            square = at(tile, key * width + column)
            transpose_square(at(out, column * TILE + key), TILE, square, width)


@helper
def gather(x: Any, tokens: Any, count: int, group: int, heads: int, out: Any) -> None:
    """Copies a group's `heads` heads of the rows `tokens` of `x`, with zeros for a row of -1."""
    head_dim = x.dim
    width = whole_vectors(head_dim)
    dtype = x.dtype
    token_stride = x.token
    head_stride = x.head
    start = x.address + group * heads * head_stride
    for head in range(heads):
        for index in range(count):
            row = at(out, (index * heads + head) * width)
            if tokens[index] < 0:
                fill(row, width, 0.0)
                continue
            # Scratch memory may hold NaN, so a head's padding is cleared.
            if head_dim < width:
                store(row, width - LANES, vector(row, 0.0))
            address = start + tokens[index] * token_stride + head * head_stride
            read_row(row, address, dtype, head_dim)


@helper
def scatter(x: Any, tokens: Any, count: int, group: int, heads: int, rows: Any) -> None:
    """The reverse of `gather`."""
    for index in range(count):
        if tokens[index] >= 0:
            for head in range(heads):
                address = x.address + tokens[index] * x.token + (group * heads + head) * x.head
                row = at(rows, (index * heads + head) * whole_vectors(x.dim))
                write_row(row, address, x.dtype, x.dim)


@helper
def gather_sinks(job: Any, tokens: Any, count: int, group: int, scale: Any, out: Any) -> None:
    """Each row's sink, divided by the scale so that it can be treated as any other score."""
    sinks = job.sinks
    for index in range(count):
        for member in range(job.members):
            row = index * job.members + member
            head = group * job.members + member
            address = sinks.address + tokens[index] * sinks.token + head * sinks.head
            read_row(at(out, row), address, sinks.dtype, 1)
            out[row] /= vectors.lane_max(scale)


@helper
def sink_weight(sinks: Any, row: int, peak: Any, scale: Any) -> Any:
    return vectors.lane_max(exp(vectors.multiply(vector(sinks, sinks[row] - peak), scale)))


@helper
def strip_columns(firsts: Any, stops: Any, top: int, bottom: int, start: int) -> Any:
    """The columns of the tile at `start` that rows `[top, bottom)` see, from a multiple of 16."""
    return max(firsts[top] - start, 0) & -LANES, min(stops[bottom - 1] - start, TILE)


@helper
def list_queries(job: Any, block: Any, tokens: Any, firsts: Any, stops: Any) -> None:
    """Notes each token's row in `q`, and the depths of the keys that each of the rows sees."""
    for index in range(block.count):
        tokens[index] = block.row + index
        for row in range(index * job.members, (index + 1) * job.members):
            firsts[row] = max(0, block.depth + index - job.before)
            stops[row] = min(block.length, block.depth + index + job.after + 1)


@helper
def list_keys(job: Any, block: Any, start: int, first: int, stop: int, keys: Any) -> Any:
    """Notes the row in `k` of each depth of the tile at `start`, or -1.

    That is for depths outside `[first, stop)` and keys that are not on this rank. Returns the
    range of the tile's columns that have a key.
    """
    table = int32s(job.table)
    key_rows = int32s(job.key_rows)
    page_size = job.page_size
    left, right = max(first - start, 0), min(stop - start, TILE)
    for column in range(TILE):
        keys[column] = -1
    page = block.path + (start + left) // page_size
    slot = (start + left) % page_size
    column = left
    while column < right:
        count = min(page_size - slot, right - column)
        row = table[page] * job.page_rows + slot
        for index in range(count):
            keys[column + index] = row + index
        column = column + count
        page = page + 1
        slot = 0
    if job.key_rows:
        for column in range(left, right):
            keys[column] = key_rows[keys[column]]
        while left < right and keys[left] < 0:
            left += 1
        while left < right and keys[right - 1] < 0:
            right -= 1
    return left, right
