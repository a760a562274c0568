"""The tables that tell a kernel which keys each query sees, wherever those keys are stored."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ._plan import Run

#: A block is `count` queries in consecutive rows from `row`, at consecutive depths from `depth`.
#: Their path has `length` keys, whose pages are listed from `table[path]` on. `follows` says that
#: the block before this one belongs to the same tree.
BLOCK_FIELDS = ("row", "count", "depth", "path", "length", "follows")


class QueryBlocks(NamedTuple):
    """The queries of one call in blocks, with the page tables that lead to their keys.

    A query at depth `p` sees the depths `p - before` to `p + after` of its block's path.
    The key at depth `d` has the slot `table[path + d // page_size] * page_size + d % page_size`.
    Its row in `k` is `key_rows[slot]`, or the slot itself if there are no `key_rows`. In a
    CPU's KV cache, `page_gap` rows of other heads and layers follow each page.
    """

    queries: Tensor  # [count, BLOCK_FIELDS]
    count: int  # type: ignore[assignment]
    table: Tensor
    page_size: int
    key_rows: Tensor | None
    before: int
    after: int
    most_queries: int
    most_keys: int
    page_gap: int = 0


class BlockSource(Protocol):
    """What a kernel is run on: a training batch, or a decoding step."""

    def blocks(self, size: int) -> QueryBlocks:
        """The queries in blocks of at most `size`."""


def make_blocks(
    columns: list[np.ndarray],
    table: Tensor,
    page_size: int,
    key_rows: Tensor | None,
    before: int,
    after: int,
) -> QueryBlocks:
    """`columns` has an array for each of `BLOCK_FIELDS`."""
    _, count, _, _, length, _ = columns
    most_queries = int(count.max(initial=0))
    most_keys = min(int(length.max(initial=0)), before + most_queries + after)
    queries = upload(np.stack(columns, 1), table.device)
    return QueryBlocks(
        queries, len(count), table, page_size, key_rows, before, after, most_queries, most_keys
    )


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, one after another."""
    return np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())


def rows_in(runs: Iterable[Run]) -> np.ndarray:
    table = np.array([(run.row, run.length) for run in runs], np.int64)
    return ranges(*table.reshape(-1, 2).T)


def cut_evenly(starts: np.ndarray, counts: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Cuts ranges into pieces of at most `size`: each piece's range, start and count."""
    pieces = -(-counts // size)
    owners = np.repeat(np.arange(len(counts)), pieces)
    done = ranges(np.zeros_like(pieces), pieces) * size
    return owners, starts[owners] + done, np.minimum(counts[owners] - done, size)


def upload(values: object, device: torch.device, dtype: type = np.int32) -> Tensor:
    """A table on `device`. The host does not wait for the copy."""
    # A scoring pass may come first, and autograd refuses inference tensors.
    with torch.inference_mode(False):
        table = torch.from_numpy(np.ascontiguousarray(values, dtype))
        if device.type == "cuda":
            return table.pin_memory().to(device, non_blocking=True)
        return table.to(device)
