"""The table that leads a recurrent kernel through a batch of trees, or through a decoding step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._blocks import cut_evenly, upload
from .._forest import Forest
from .._packing import Integers, read_integers
from .._plan import UNBOUNDED
from .order import SEGMENT

#: A segment is `count` rows from `start`, each the parent of the next. Its state comes from the
#: slot `source`. The other three are segments, or -1; only the backward pass reads them.
FIELDS = START, COUNT, SOURCE, PARENT, FIRST_CHILD, NEXT_SIBLING = range(6)
#: Two sources that are no slot: a state of zeros, and the state after the row before.
FRESH = -1
CONTINUED = -2


class Segments(NamedTuple):
    """Tree `i` has the segments `bounds[i]` to `bounds[i + 1]`, with parents before children.

    The state after row `t` goes to the slot `saves[t]`, unless that is -1.
    """

    table: Tensor  # [segments, FIELDS]
    bounds: Tensor
    saves: Tensor
    slots: int  # that the forks of a training batch need
    most_in_a_tree: int

    @property
    def trees(self) -> int:
        return len(self.bounds) - 1


def segments_of(forest: Forest, device: torch.device) -> Segments:
    """A tree is cut by its own shape alone, so its gradient does not depend on the batch."""
    tokens = forest.tokens
    index = np.arange(tokens)
    # Depth first, a token's parent is the last one before it that is one level higher.
    by_depth = np.lexsort((index, forest.depths))
    keys = forest.depths * tokens + index
    parents = by_depth[np.searchsorted(keys[by_depth], keys - tokens) - 1]
    is_root = forest.depths == 0
    parents[is_root] = -1
    is_fork = np.bincount(parents[~is_root], minlength=tokens) > 1

    # A fork's state is needed until its subtree ends, so a tree needs a slot for each fork on its
    # busiest path.
    forks = np.flatnonzero(is_fork)
    opened, closed = (np.bincount(x, minlength=tokens + 1) for x in (forks, forest.ends[forks]))
    open_forks = (opened - closed).cumsum()[:-1]
    needed = np.maximum.reduceat(open_forks, forest.roots)
    first_slots = (needed.cumsum() - needed)[is_root.cumsum() - 1]
    saves = np.where(is_fork, first_slots + open_forks - 1, -1)

    stretches = np.flatnonzero(is_root | is_fork[parents])
    _, starts, counts = cut_evenly(stretches, np.diff(stretches, append=tokens), SEGMENT)
    table = np.full((len(starts), len(FIELDS)), -1)
    table[:, START] = starts
    table[:, COUNT] = counts
    table[:, SOURCE] = FRESH
    children = np.flatnonzero(~is_root[starts])
    before = parents[starts[children]]
    table[children, SOURCE] = np.where(is_fork[before], saves[before], CONTINUED)
    table[children, PARENT] = np.searchsorted(starts, before, "right") - 1
    for child in reversed(children.tolist()):
        parent = table[child, PARENT]
        table[child, NEXT_SIBLING] = table[parent, FIRST_CHILD]
        table[parent, FIRST_CHILD] = child
    bounds = np.append(np.searchsorted(starts, forest.roots), len(starts))
    return Segments(
        upload(table, device),
        upload(bounds, device),
        upload(saves, device),
        int(needed.sum()),
        int(np.diff(bounds).max(initial=0)),
    )


class StateStep:
    """Which states one decoding pass reads and writes. Build it once and pass it to every layer.

    Sequence `i` brings `counts[i]` tokens, and starts from the state in slot `sources[i]`, or from
    zeros if that is -1. `saves` has an integer for each token: the slot that gets the state after
    it, or -1. So a sequence can keep its own slot, fork from another's, or leave snapshots.

    Any number of sequences may read a slot, but only while no other one writes it.
    """

    def __init__(
        self,
        sources: Integers,
        counts: Integers,
        saves: Integers,
        device: torch.device | str = "cpu",
    ) -> None:
        self._room = UNBOUNDED  # the fewest slots of any states that it has been used with
        source, count, save = self._checked(sources, counts, saves)
        self.tokens = len(save)
        self._memory = upload(_step_table(source, count, save), torch.device(device))
        table, saved = self._memory.split([len(count) * len(FIELDS), self.tokens])
        bounds = upload(np.arange(len(count) + 1), self._memory.device)
        self._segments = Segments(table.view(len(count), len(FIELDS)), bounds, saved, 0, 1)

    @classmethod
    def refillable(cls, tokens: int, device: torch.device | str = "cpu") -> "StateStep":
        """A step of `tokens` rows that are all padding, with room for a sequence in each."""
        return cls([FRESH] * tokens, [1] * tokens, [-1] * tokens, device)

    def refill(self, sources: Integers, counts: Integers, saves: Integers) -> None:
        """Make it another step in the same memory, so that a CUDA graph replays on the new one.

        Rows that are left over become padding, which reads and writes no slot.
        """
        source, count, save = self._checked(sources, counts, saves)
        source, count = source[count > 0], count[count > 0]
        spare_rows = self.tokens - len(save)
        spare = self._segments.trees - len(count)
        if spare_rows < 0 or spare < (spare_rows > 0):
            raise ValueError(
                f"the step has room for {self._segments.trees} sequences and {self.tokens} tokens, "
                f"not for {len(count)} and {len(save)} with their padding"
            )
        padding = np.zeros(spare, np.int64)
        padding[:1] = spare_rows
        table = _step_table(
            np.append(source, np.full(spare, FRESH)),
            np.append(count, padding),
            np.append(save, np.full(spare_rows, -1)),
        )
        self._memory.copy_(upload(table, self._memory.device))

    def _checked(
        self, sources: Integers, counts: Integers, saves: Integers
    ) -> tuple[np.ndarray, ...]:
        source = read_integers("sources", sources)
        count = read_integers("counts", counts)
        save = read_integers("saves", saves)
        if count.min(initial=0) < 0 or min(source.min(initial=0), save.min(initial=0)) < -1:
            raise ValueError("counts must not be negative, and a slot is -1 or more")
        if len(source) != len(count) or len(save) != count.sum():
            raise ValueError(
                f"{len(count)} sequences of {count.sum()} tokens need as many sources and saves, "
                f"not {len(source)} and {len(save)}"
            )
        last_slot = int(max(source.max(initial=-1), save.max(initial=-1)))
        _check_room(last_slot, self._room)
        _check_writers(source, count, save)
        self._last_slot = last_slot
        return source, count, save

    def _segments_for(self, slots: int) -> Segments:
        _check_room(self._last_slot, slots)
        self._room = min(self._room, slots)
        return self._segments


def _step_table(sources: np.ndarray, counts: np.ndarray, saves: np.ndarray) -> np.ndarray:
    """A segment for each sequence, and then `saves`, so that one copy moves both."""
    table = np.full((len(counts), len(FIELDS)), -1)
    table[:, START] = counts.cumsum() - counts
    table[:, COUNT] = counts
    table[:, SOURCE] = sources
    return np.append(table, saves)


def _check_room(last_slot: int, slots: int) -> None:
    if last_slot >= slots:
        raise ValueError(f"the step uses slot {last_slot}, but the states have {slots} slots")


def _check_writers(sources: np.ndarray, counts: np.ndarray, saves: np.ndarray) -> None:
    """Sequences run at once, so a slot that one writes must be no other's."""
    sequences = np.arange(len(counts))
    is_saved = saves >= 0
    written = saves[is_saved].tolist()
    writers = dict(zip(written, sequences.repeat(counts)[is_saved].tolist(), strict=True))
    if len(writers) < len(written):
        raise ValueError("two tokens are saved in the same slot")
    for sequence, (slot, count) in enumerate(zip(sources.tolist(), counts.tolist(), strict=True)):
        if count and writers.get(slot, sequence) != sequence:
            raise ValueError(
                f"sequence {sequence} reads slot {slot}, which sequence {writers[slot]} writes"
            )
