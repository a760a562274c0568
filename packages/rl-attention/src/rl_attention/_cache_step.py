"""Where the tokens of one pass over a KV cache belong, as the tables that kernels read."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._blocks import BLOCK_FIELDS, QueryBlocks, cut_evenly, make_blocks, ranges, upload
from ._checks import check_count
from ._packing import read_integers
from ._plan import UNBOUNDED

PageTables = Sequence[Sequence[int]] | np.ndarray
Numbers = Sequence[int] | np.ndarray
# A refillable step's scratch memory is sized for full blocks, and decoding has few queries in one.
_MOST_BLOCK_QUERIES = 16


class _Sequences(NamedTuple):
    starts: np.ndarray
    counts: np.ndarray
    paths: np.ndarray  # where each one's pages begin in `table`
    table: np.ndarray
    slots: np.ndarray  # of each token

    def block_columns(self, size: int) -> list[np.ndarray]:
        depth, count, paths = self.starts, self.counts, self.paths
        if not ((count > 0) & (count <= size)).all():
            owners, depth, count = cut_evenly(depth, count, size)
            paths = paths[owners]
        return [count.cumsum() - count, count, depth, paths, depth + count, np.zeros_like(count)]


class CacheStep:
    """Where one forward pass's new tokens belong. Build it once and pass it to every layer.

    Sequence `i` brings `counts[i]` tokens, for the positions from `starts[i]` on: a piece of its
    prompt, or one token to decode. Its position `p` is in page `page_tables[i][p // page_size]`.
    Sequences may share pages that are full by the end of this step, but only one writes to a slot.
    """

    def __init__(
        self,
        page_tables: PageTables,
        starts: Numbers,
        counts: Numbers,
        page_size: int,
        device: torch.device | str = "cpu",
    ) -> None:
        check_count("page_size", page_size)
        self._page_size = int(page_size)
        sequences = _read_sequences(page_tables, starts, counts, self._page_size)
        self.tokens = len(sequences.slots)
        self._last_page = int(sequences.table.max(initial=0))
        self._slots = upload(sequences.slots, torch.device(device), np.int64)
        table = upload(sequences.table, torch.device(device))
        self._tables = _Tables(sequences, table, self._page_size)
        self._calls: dict[Hashable, Callable[..., Tensor]] = {}

    @classmethod
    def refillable(
        cls,
        tokens: int,
        pages: int,
        page_size: int,
        spare_page: int,
        device: torch.device | str = "cpu",
    ) -> "CacheStep":
        """A step of `tokens` rows, whose tables keep their sizes and addresses through `refill`.

        So a pass that was recorded, as in a CUDA graph, can be replayed on other sequences.

        Args:
            pages: The most that a sequence may have.
            spare_page: Takes the keys of the rows that no sequence fills. All other pages that the
                step uses must come before it.
        """
        check_count("tokens", tokens)
        check_count("pages", pages)
        step = cls([[spare_page]], [0], [0], page_size, device)
        step.tokens = int(tokens)
        step._slots = upload(np.zeros(tokens), torch.device(device), np.int64)
        table = step._tables.table
        with torch.inference_mode(False):
            table = table.new_empty(tokens * pages + tokens)  # the padding's pages come last
        room = step.tokens, pages * step._page_size
        step._tables = _Tables(step._tables.sequences, table, step._page_size, room)
        step.refill([], [], [])
        return step

    def refill(self, page_tables: PageTables, starts: Numbers, counts: Numbers) -> None:
        """Makes a `refillable` step describe these sequences. Their tokens are its first rows."""
        if self._tables.room is None:
            raise ValueError("only a step from CacheStep.refillable can be refilled")
        size, spare = self._page_size, self._last_page
        given = _read_sequences(page_tables, starts, counts, size)
        padding = self.tokens - len(given.slots)
        longest = self._tables.room[1]
        if (
            padding < 0
            or (given.starts + given.counts).max(initial=0) > longest
            or len(given.table) + padding > len(self._tables.table)
        ):
            raise ValueError(
                f"the step has room for {self.tokens} tokens of sequences with at most "
                f"{longest // size} pages"
            )
        if given.table.max(initial=-1) >= spare:
            raise ValueError(f"the sequences' pages must come before the spare page, {spare}")
        if padding:
            pairs: Any = zip(given, _padding(padding, spare, size, len(given.table)), strict=True)
            given = _Sequences(*(np.concatenate(pair) for pair in pairs))
        _overwrite(self._slots, given.slots)
        self._tables.refill(given)


def _padding(tokens: int, spare: int, page_size: int, path: int) -> _Sequences:
    """Short sequences on the spare page, which stands at `path` in the table.

    Their results must repeat too, or a replay could not be checked against a plain pass. So they
    all read the first one's keys, and the others write theirs to a last slot that none reads.
    """
    counts = np.diff(np.arange(0, tokens, max(1, page_size - 1)), append=tokens)
    slots = spare * page_size + np.minimum(np.arange(tokens), page_size - 1)
    starts = np.zeros_like(counts)
    return _Sequences(starts, counts, starts + path, np.array([spare]), slots)


class _Tables:
    """A step's query blocks. `room` is a refillable step's most tokens, and its longest length."""

    def __init__(
        self,
        sequences: _Sequences,
        table: Tensor,
        page_size: int,
        room: tuple[int, int] | None = None,
    ) -> None:
        self.sequences = sequences
        self.table = table
        self.room = room
        self._page_size = page_size
        self._blocks: dict[int, QueryBlocks] = {}

    def blocks(self, size: int, before: int) -> QueryBlocks:
        """For the layers that look at most `before` positions back."""
        size = size if self.room is None else min(size, _MOST_BLOCK_QUERIES, self.room[0])
        if size not in self._blocks:
            columns = list(self._queries(size).T)
            blocks = make_blocks(columns, self.table, self._page_size, None, UNBOUNDED, 0)
            if self.room is not None:
                blocks = blocks._replace(most_queries=size, most_keys=max(self.room))
            self._blocks[size] = blocks
        blocks = self._blocks[size]
        most_keys = min(blocks.most_keys, before + blocks.most_queries)
        return blocks._replace(before=before, most_keys=most_keys)

    def refill(self, sequences: _Sequences) -> None:
        self.sequences = sequences
        _overwrite(self.table[: len(sequences.table)], sequences.table)
        for size, blocks in self._blocks.items():
            _overwrite(blocks.queries, self._queries(size))

    def _queries(self, size: int) -> np.ndarray:
        """A refillable step has a block for each token. Those that it does not need are empty."""
        columns = self.sequences.block_columns(size)
        used = len(columns[0])
        queries = np.zeros((used if self.room is None else self.room[0], len(BLOCK_FIELDS)), int)
        queries.T[:, :used] = columns
        return queries


class StepBlocks(NamedTuple):
    """The `BlockSource` of a step's layers with one window."""

    tables: _Tables
    before: int
    page_gap: int

    def blocks(self, size: int) -> QueryBlocks:
        return self.tables.blocks(size, self.before)._replace(page_gap=self.page_gap)


def _overwrite(table: Tensor, values: np.ndarray) -> None:
    if table.is_cpu:
        table.numpy()[...] = values
    else:
        table.copy_(upload(values, table.device, np.int64))


def _read_sequences(
    page_tables: PageTables, starts: Numbers, counts: Numbers, page_size: int
) -> _Sequences:
    first, count = read_integers("starts", starts), read_integers("counts", counts)
    if not len(page_tables) == len(first) == len(count):
        raise ValueError(
            "each sequence needs a page table, a start and a count, but there are "
            f"{len(page_tables)}, {len(first)} and {len(count)}"
        )
    if isinstance(page_tables, np.ndarray) and page_tables.ndim == 2:
        pages = page_tables.ravel()
        sizes = np.full(len(first), page_tables.shape[1])
    else:
        pages = np.array([*chain.from_iterable(page_tables)])
        sizes = np.array([len(pages) for pages in page_tables], np.int64)
    table = read_integers("page_tables", pages)
    if min(x.min(initial=0) for x in (first, count, table)) < 0:
        raise ValueError("starts, counts and page numbers must not be negative")
    if (last_page := int(table.max(initial=0))) * page_size >= UNBOUNDED:
        raise ValueError(f"page {last_page} is past the limit of {UNBOUNDED - 1} tokens")
    for index in np.flatnonzero(count > sizes * page_size - first)[:1]:
        raise ValueError(
            f"sequence {index} reaches position {first[index] + count[index] - 1}, but its "
            f"page table has only {sizes[index]} pages of {page_size}"
        )
    paths = sizes.cumsum() - sizes
    positions = ranges(first, count)
    slots = table[paths.repeat(count) + positions // page_size] * page_size + positions % page_size
    if len(set(slots.tolist())) != len(slots):
        raise ValueError("two new tokens have the same slot; copy a shared page before writing")
    return _Sequences(first, count, paths, table, slots)
