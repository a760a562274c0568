"""The shape of a whole micro-batch: its trees, their branches, and each branch's path to its root.

A token's index counts through the whole batch, before it is cut between ranks. Its depth is the
number of its ancestors. A branch is a stretch of tokens in which each is the parent of the next,
down to a leaf. A plain sample is a tree of one branch.
"""

from collections.abc import Sequence

import numpy as np

from ._blocks import ranges, rows_in
from ._plan import Run

PAGE = 64


class Forest:
    """A batch's trees. `subtree_ends` counts within each sample; without it, none branches."""

    def __init__(self, lengths: Sequence[int], subtree_ends: np.ndarray | None = None) -> None:
        sizes = np.array(lengths, np.int64)
        self.offsets = sizes.cumsum() - sizes
        self.tokens = int(sizes.sum())
        index = np.arange(self.tokens)
        limits = np.repeat(self.offsets + sizes, sizes)
        #: For each token, the index just past its last descendant.
        self.ends = limits
        if subtree_ends is not None:
            self.ends = subtree_ends + np.repeat(self.offsets, sizes)
            outside = (self.ends <= index) | (self.ends > limits)
            self._refuse(np.flatnonzero(outside), "must lie after it and within the sample")
        self.is_plain = bool((self.ends == limits).all())
        # Every earlier token is an ancestor, but for those whose subtree has already ended.
        self.depths = index - np.bincount(self.ends, minlength=self.tokens + 1).cumsum()[:-1]
        self.roots = np.flatnonzero(self.depths == 0)
        is_leaf = self.ends == index + 1
        self.branch_stops = np.flatnonzero(is_leaf) + 1
        self.branch_starts = np.append(0, self.branch_stops)[:-1]
        overlong = ~is_leaf[:-1] & (self.ends[1:] > self.ends[:-1])
        self._refuse(np.flatnonzero(overlong) + 1, "lies past its parent's")
        self._list_paths()

    def _list_paths(self) -> None:
        """Lists each branch's path in pages of indices, which branches share where they can."""
        path = np.zeros(int(self.depths.max(initial=0)) + PAGE, np.int64)
        own: list[int] = []
        table: list[int] = []
        paths = []
        pages = [path[:0]]
        page_count = 0
        depths = self.depths[self.branch_starts].tolist()
        for start, stop, depth in zip(
            self.branch_starts.tolist(), self.branch_stops.tolist(), depths, strict=True
        ):
            if depth and self.ends[start] > self.ends[path[depth - 1]]:
                self._refuse(np.array([start]), "lies past its parent's")
            length = depth + stop - start
            path[depth:length] = np.arange(start, stop)
            # Whole pages above the fork are the previous branch's. The page with the fork is
            # copied.
            shared = depth // PAGE
            needed = -(-length // PAGE)
            pages.append(path[shared * PAGE : needed * PAGE].copy())
            own[shared:] = range(page_count, page_count + needed - shared)
            page_count += needed - shared
            paths.append(len(table))
            table += own
        #: Branch `b` has at depth `d` the token `pages[table[paths[b] + d // PAGE], d % PAGE]`.
        self.paths = np.array(paths, np.int64)
        self.table = table
        self.pages = np.concatenate(pages).reshape(-1, PAGE)

    def _refuse(self, indices: np.ndarray, reason: str) -> None:
        if len(indices):
            index = indices[0]
            sample = np.searchsorted(self.offsets, index, "right") - 1
            offset = self.offsets[sample]
            raise ValueError(
                f"subtree_ends gives token {index - offset} of sample {sample} the end "
                f"{self.ends[index] - offset}, which {reason}"
            )

    def indices_of(self, runs: Sequence[Run]) -> np.ndarray:
        samples, starts, stops, _ = np.array(runs, np.int64).reshape(-1, 4).T
        return ranges(self.offsets[samples] + starts, stops - starts)

    def rows_of(self, runs: Sequence[Run]) -> np.ndarray:
        """Each token's row, or -1 if it is in none of `runs`."""
        found = np.full(self.tokens, -1)
        found[self.indices_of(runs)] = rows_in(runs)
        return found

    def root_of(self, indices: np.ndarray) -> np.ndarray:
        return self.roots[np.searchsorted(self.roots, indices, "right") - 1]

    def with_ancestors(self, run: Run, before: int) -> list[Run]:
        """`run`, and the earlier tokens that it sees by looking at most `before` back."""
        offset = int(self.offsets[run.sample])
        start, stop = offset + run.start, offset + run.stop
        near = self.depths[offset:start] >= self.depths[start:stop].min() - before
        earlier = np.flatnonzero(near & (self.ends[offset:start] > start))
        return [*_runs(run.sample, earlier), run]

    def with_descendants(self, run: Run, before: int) -> list[Run]:
        """`run`, and the later tokens that see it by looking at most `before` back."""
        offset = int(self.offsets[run.sample])
        start, stop = offset + run.start, offset + run.stop
        depths = self.depths[stop : self.ends[start:stop].max()]
        later = np.flatnonzero(depths <= self.depths[start:stop].max() + before)
        return [run, *_runs(run.sample, run.stop + later)]


def _runs(sample: int, positions: np.ndarray) -> list[Run]:
    pieces = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return [Run(sample, int(piece[0]), int(piece[-1]) + 1, 0) for piece in pieces if len(piece)]
