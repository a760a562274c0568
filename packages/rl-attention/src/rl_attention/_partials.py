"""Adding each key's gradient over chunks of queries in position order, wherever they are held.

Every chunk of queries leaves a partial gradient for the keys it sees, and sends it to their owner.
All of them at once would grow with the square of a sample, so keys are taken a round at a time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ._exchange import all_to_all, row_index
from ._layout import Layout
from ._plan import Plan, Run, Span

# The chunks of keys in a round, and so the most partial rows that one query leaves at a time.
ROUND_CHUNKS = 8


def chunks(run: Run, chunk: int) -> Iterator[Run]:
    return (run.clip(start, start + chunk) for start in range(run.start, run.stop, chunk))


class Round:
    """The partial gradients of the keys at positions `[start, stop)` of every sample."""

    def __init__(self, layout: Layout, plan: Plan, chunk: int, start: int, stop: int) -> None:
        self._group = layout.group
        partials = [_partials(layout, runs, plan, chunk, start, stop) for runs in layout.held]
        #: This rank's chunks of queries, each with its keys' rows in the buffer of partials.
        self.spans = partials[layout.rank]
        self.rows = sum(span.keys.length for span in self.spans)

        sent = [_deliveries(self.spans, runs) for runs in layout.held]
        received = [_deliveries(spans, layout.held[layout.rank]) for spans in partials]
        self._send_sizes = [sum(part.length for _, part, _ in parts) for parts in sent]
        self._receive_sizes = [sum(part.length for _, part, _ in parts) for parts in received]
        self._send_rows = row_index(
            (part for parts in sent for _, part, _ in parts), torch.device("cpu")
        )
        arrivals = [(position, target) for parts in received for position, _, target in parts]
        self._targets = [target.rows for _, target in arrivals]
        self._sizes = [target.length for _, target in arrivals]
        self._order = sorted(range(len(arrivals)), key=lambda index: arrivals[index][0])

    def add_to(self, total: Tensor, partials: Tensor) -> None:
        """Send `partials` to their keys' owners, and add those that arrive here to `total`."""
        outgoing = partials.index_select(0, self._send_rows)
        incoming = all_to_all(outgoing, self._send_sizes, self._receive_sizes, self._group)
        parts = incoming.split(self._sizes)
        for index in self._order:
            total[self._targets[index]].add_(parts[index])


def rounds(layout: Layout, plan: Plan, chunk: int) -> list[Round]:
    """The same number on every rank."""
    keys = ROUND_CHUNKS * chunk
    starts = range(0, max(layout.lengths, default=0), keys)
    return [Round(layout, plan, chunk, start, start + keys) for start in starts]


def _partials(
    layout: Layout, held: Sequence[Run], plan: Plan, chunk: int, start: int, stop: int
) -> list[Span]:
    spans, row = [], 0
    for run in held:
        for queries in chunks(run, chunk):
            keys = layout.reach(queries, plan.before, plan.after).clip(start, stop)
            if keys.length:
                spans.append(Span(queries, keys._replace(row=row)))
                row += keys.length
    return spans


def _deliveries(partials: list[Span], held: Sequence[Run]) -> list[tuple[int, Run, Run]]:
    """What of `partials` goes to the owner of `held`: its queries' position, from rows, to rows."""
    by_sample = defaultdict(list)
    for run in held:
        by_sample[run.sample].append(run)
    return [
        (queries.start, keys.clip(run.start, run.stop), run.clip(keys.start, keys.stop))
        for queries, keys in partials
        for run in by_sample[keys.sample]
        if run.start < keys.stop and keys.start < run.stop
    ]
