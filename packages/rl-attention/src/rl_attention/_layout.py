"""Where every token is, and from that what each call computes and fetches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ._exchange import Exchange
from ._plan import Plan, Run, Span


class Route(NamedTuple):
    """A plan, and the exchange that fills the buffer it reads, if one is needed."""

    plan: Plan
    exchange: Exchange | None


class Layout:
    """`held[r]` lists the runs of rank `r` of `group`, in row order."""

    def __init__(
        self, held: Sequence[Sequence[Run]], samples: int, group: dist.ProcessGroup | None
    ) -> None:
        self.held, self.group = held, group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.lengths = _sample_lengths(held, samples)
        self.tokens = sum(run.length for run in held[self.rank])
        self._routes: dict[tuple[int, int, torch.device], Route] = {}

    def route(self, before: int, after: int, device: torch.device) -> Route:
        """How each of this rank's tokens meets those up to `before` and `after` it."""
        key = (before, after, device)
        if key not in self._routes:
            own = self.held[self.rank]
            if self.group is None and all(run.length == self.lengths[run.sample] for run in own):
                exchange, keys = None, own
            else:
                reached = [[self.reach(run, before, after) for run in runs] for runs in self.held]
                with torch.inference_mode(False):
                    exchange = Exchange(self.held, reached, self.rank, self.group, device)
                keys = exchange.reached
            self._routes[key] = Route(Plan(tuple(map(Span, own, keys)), before, after), exchange)
        return self._routes[key]

    def reach(self, run: Run, before: int, after: int) -> Run:
        """The positions within reach of `run`, with no row yet."""
        whole = Run(run.sample, 0, self.lengths[run.sample], 0)
        return whole.clip(run.start - before, run.stop + after)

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
