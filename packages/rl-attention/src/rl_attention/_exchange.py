"""Bringing each rank the rows that its own tokens reach, in position order."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._blocks import rows_in, upload
from ._plan import Run


def row_index(runs: Iterable[Run], device: torch.device) -> Tensor:
    """The rows of `runs`, one after another."""
    return upload(rows_in(runs), device, np.int64)


def all_to_all(
    outgoing: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None
) -> Tensor:
    if group is None:
        return outgoing
    incoming = outgoing.new_empty((sum(received), *outgoing.shape[1:]))
    dist.all_to_all_single(incoming, outgoing, received, sent, group=group)
    return incoming


def _merge(reached: Iterable[Run]) -> dict[int, list[Run]]:
    """Lay the union of `reached` out in a buffer, and return its runs by sample."""
    buffer: dict[int, list[Run]] = defaultdict(list)
    size = 0
    for sample, start, stop, _ in sorted(reached):
        runs = buffer[sample]
        if runs and start <= runs[-1].stop:
            size += max(0, stop - runs[-1].stop)
            runs[-1] = runs[-1]._replace(stop=max(stop, runs[-1].stop))
        else:
            runs.append(Run(sample, start, stop, size))
            size += stop - start
    return buffer


def _overlaps(held: Sequence[Run], buffer: dict[int, list[Run]]) -> list[tuple[Run, Run]]:
    """Each stretch that is both held and wanted, as the holder's rows and the buffer's rows."""
    return [
        (own.clip(wanted.start, wanted.stop), wanted.clip(own.start, own.stop))
        for own in held
        for wanted in buffer[own.sample]
        if own.start < wanted.stop and wanted.start < own.stop
    ]


class Exchange:
    """One all-to-all, after which this rank has every position that it reaches.

    `held[r]` is what rank `r` holds and `reached[r]` is what it needs.
    """

    def __init__(
        self,
        held: Sequence[Sequence[Run]],
        reached: Sequence[Sequence[Run]],
        rank: int,
        group: dist.ProcessGroup | None,
        device: torch.device,
    ) -> None:
        # Every rank knows what all hold and need, so no sizes have to be sent ahead of the rows.
        buffers = [_merge(runs) for runs in reached]
        sent = [_overlaps(held[rank], buffer) for buffer in buffers]
        received = [_overlaps(runs, buffers[rank]) for runs in held]
        self._group = group
        self._own_rows = sum(run.length for run in held[rank])
        self._send_sizes = [sum(own.length for own, _ in pairs) for pairs in sent]
        self._receive_sizes = [sum(own.length for own, _ in pairs) for pairs in received]
        self._send_rows = row_index((own for pairs in sent for own, _ in pairs), device)
        buffer_rows = rows_in(put for pairs in received for _, put in pairs)
        self._buffer_rows = upload(buffer_rows, device, np.int64)
        # Rows arrive rank by rank, and the kernels want them in order of position.
        self._arrival_order = upload(buffer_rows.argsort(), device, np.int64)
        #: This rank's `reached`, with their rows in the fetched buffer.
        self.reached = [
            next(run for run in buffers[rank][sample] if stop <= run.stop).clip(start, stop)
            for sample, start, stop, _ in reached[rank]
        ]

    def fetch(self, *tensors: Tensor) -> list[Tensor]:
        """Fetch the rows of tensors that differ only in their last size, in one message."""
        outgoing = torch.cat(tensors, -1).index_select(0, self._send_rows)
        incoming = all_to_all(outgoing, self._send_sizes, self._receive_sizes, self._group)
        ordered = incoming.index_select(0, self._arrival_order)
        return list(ordered.split([tensor.shape[-1] for tensor in tensors], -1))

    def sum_back(self, *grads: Tensor) -> list[Tensor]:
        """The adjoint of `fetch`: each row's gradients, added in rank order on its owner."""
        outgoing = torch.cat(grads, -1).index_select(0, self._buffer_rows)
        incoming = all_to_all(outgoing, self._receive_sizes, self._send_sizes, self._group)
        # Half precision is rounded once, after the last rank's share.
        wide = torch.promote_types(incoming.dtype, torch.float32)
        total = incoming.new_zeros((self._own_rows, *incoming.shape[1:]), dtype=wide)
        # One rank at a time: with no row twice in a call, CUDA's atomic additions have one order.
        for rows, part in zip(
            self._send_rows.split(self._send_sizes), incoming.split(self._send_sizes), strict=True
        ):
            total.index_add_(0, rows, part.to(wide))
        return list(total.to(incoming.dtype).split([grad.shape[-1] for grad in grads], -1))


class FetchKeys(torch.autograd.Function):
    """`Exchange.fetch` of keys and values, with their gradients sent back."""

    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, exchange: Exchange) -> tuple[Tensor, ...]:
        ctx.exchange = exchange
        return tuple(exchange.fetch(k, v))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.exchange.sum_back(dk, dv), None
