"""Which rank holds each token, and from that what each call computes and fetches."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ._exchange import Exchange
from ._forest import Forest
from ._pairing import Pairing
from ._plan import UNBOUNDED, Run


class Route(NamedTuple):
    """What a rank computes, and the exchange that brings it other ranks' rows, if it needs one."""

    pairing: Pairing
    exchange: Exchange | None


class Placement:
    """Where a micro-batch's tokens are. `held[r]` lists rank `r`'s runs, in row order."""

    def __init__(
        self,
        held: Sequence[Sequence[Run]],
        samples: int,
        subtree_ends: np.ndarray | None,
        group: dist.ProcessGroup | None,
    ) -> None:
        self.held = held
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.lengths = _sample_lengths(held, samples)
        if sum(self.lengths) >= UNBOUNDED:
            raise ValueError(
                f"the ranks hold {sum(self.lengths)} tokens; the limit is {UNBOUNDED - 1}"
            )
        if subtree_ends is not None and len(subtree_ends) != sum(self.lengths):
            raise ValueError(
                "subtree_ends needs one integer for each of the whole batch's "
                f"{sum(self.lengths)} tokens, but it has {len(subtree_ends)}"
            )
        self._subtree_ends = subtree_ends
        self.has_trees = subtree_ends is not None and not self.forest.is_plain
        self.tokens = sum(run.length for run in held[self.rank])
        self._routes: dict[tuple[int, int, torch.device, bool], Route] = {}

    @cached_property
    def forest(self) -> Forest:
        return Forest(self.lengths, self._subtree_ends)

    def route(self, before: int, after: int, device: torch.device, mirrored: bool = False) -> Route:
        """How this rank's queries meet the keys up to `before` and `after` them.

        If `mirrored`, how its keys meet the queries that see them.
        """
        key = (before, after, device, mirrored)
        if key not in self._routes:
            own = self.held[self.rank]
            # Whole samples on one rank are read where they lie, with no copy.
            if self.group is None and all(run.length == self.lengths[run.sample] for run in own):
                exchange = None
                fetched = own
            else:
                reached = [
                    [part for run in runs for part in self._reach(run, before, after, mirrored)]
                    for runs in self.held
                ]
                exchange = Exchange(self.held, reached, self.rank, self.group, device)
                fetched = exchange.reached
            queries, keys = (fetched, own) if mirrored else (own, fetched)
            pairing = Pairing(self.forest, queries, keys, before, after, device)
            self._routes[key] = Route(pairing, exchange)
        return self._routes[key]

    def _reach(self, run: Run, before: int, after: int, mirrored: bool) -> list[Run]:
        """The positions that `run` sees, or that see it, with no rows yet."""
        if self.has_trees:
            relatives = self.forest.with_descendants if mirrored else self.forest.with_ancestors
            return relatives(run, before)
        back, ahead = (after, before) if mirrored else (before, after)
        whole = Run(run.sample, 0, self.lengths[run.sample], 0)
        return [whole.clip(run.start - back, run.stop + ahead)]

    def depths(self) -> np.ndarray:
        """How many ancestors each of this rank's tokens has, in row order."""
        return self.forest.depths[self.forest.indices_of(self.held[self.rank])]

    def check_cuts(self, chunk: int) -> None:
        for rank, runs in enumerate(self.held):
            for run in runs:
                if run.start % chunk:
                    raise ValueError(
                        f"exact_chunk={chunk} needs every cut at a multiple of {chunk}, but rank "
                        f"{rank} holds a piece of sample {run.sample} from position {run.start}"
                    )


def _sample_lengths(held: Sequence[Sequence[Run]], samples: int) -> tuple[int, ...]:
    """Each sample's length, provided that its positions are each held exactly once."""
    lengths = [0] * samples
    for sample, start, stop, _ in sorted(run for runs in held for run in runs):
        if start < lengths[sample]:
            raise ValueError(f"position {start} of sample {sample} is held twice")
        if start > lengths[sample]:
            raise ValueError(
                f"no rank holds position {lengths[sample]} of sample {sample}; positions count "
                "from 0 in each sample, and `group` must hold every rank that has a part of it"
            )
        lengths[sample] = stop
    return tuple(lengths)
