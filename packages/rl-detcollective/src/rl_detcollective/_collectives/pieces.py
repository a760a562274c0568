"""The collectives, piece by piece over any transport.

An element's values from all ranks always meet on one rank and are added there by one function, so
how a message is cut and carried cannot change a bit.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._transports.base import LOOK_AHEAD, Pieces, Staging, Transport
from .flat import FlatView

# Writes the combination of the ranks' pieces to its second argument, which may be one of them.
Combine = Callable[[Sequence[Tensor], Tensor], None]


class PieceByPiece:
    """Cuts messages of any size into pieces that fit a transport's buffers."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self.transport = transport
        self._device = device

    # Only lists and strided tensors are packed, so these two are often never needed.
    @functools.cached_property
    def _inputs(self) -> Staging:
        return Staging.allocate(self.transport.capacity, self._device)

    @functools.cached_property
    def _outputs(self) -> Staging:
        return Staging.allocate(self.transport.capacity, self._device)

    def all_reduce(self, source: FlatView, target: FlatView, combine: Combine) -> None:
        transport = self.transport
        ranks = transport.world_size
        # A small message goes whole to every rank, which takes one step. A large one is scattered,
        # added up in shares and gathered, which sends and adds less.
        swap = source.size * source.dtype.itemsize <= transport.swap_bytes
        cuts = self._cuts(source, 1 if swap else ranks)

        def in_place(start: int, size: int) -> Pieces | None:
            piece = source.view(start, start + size)
            return None if piece is None else piece.tensor_split(ranks)

        # The last piece's start and its sum, if that still lies in the staging buffer.
        staged: list[tuple[int, Tensor]] = []

        def write_staged() -> None:
            if staged:
                transport.settle()  # its gather may still be under way
                target.write(*staged.pop())

        for index, (start, size) in enumerate(cuts):
            piece = self._read(source, start, size)
            # Where the output is one stretch of memory, the sum goes straight into it.
            direct = target.view(start, start + size)
            out = self._outputs.view(target.dtype, 0, size) if direct is None else direct
            if swap:
                write_staged()
                combine(transport.share(piece), out)
            else:
                shares = out.tensor_split(ranks)
                upcoming = _upcoming(cuts, index, in_place)
                received = transport.scatter(piece.tensor_split(ranks), upcoming)
                # Only now, so that the last piece was gathered while this one was packed and sent.
                write_staged()
                combine(received, shares[transport.rank])
                transport.gather(shares)
            if direct is None:
                staged.append((start, out))
        write_staged()

    def reduce_scatter(
        self, sources: Sequence[FlatView], target: FlatView, combine: Combine
    ) -> None:
        cuts = self._cuts(target)

        def in_place(start: int, size: int) -> Pieces | None:
            views = (source.view(start, start + size) for source in sources)
            pieces = [view for view in views if view is not None]
            return pieces if len(pieces) == len(sources) else None

        for index, (start, size) in enumerate(cuts):
            pieces = [self._read(source, start, size, r) for r, source in enumerate(sources)]
            direct = target.view(start, start + size)
            out = self._outputs.view(target.dtype, 0, size) if direct is None else direct
            combine(self.transport.scatter(pieces, _upcoming(cuts, index, in_place)), out)
            if direct is None:
                target.write(start, out)

    def all_gather(self, source: FlatView, targets: Sequence[FlatView]) -> None:
        self.transport.settle()  # the ranks must agree before anything is written
        for start, size in self._cuts(source):
            direct = [target.view(start, start + size) for target in targets]
            outs = [
                self._outputs.view(source.dtype, r * size, size) if view is None else view
                for r, view in enumerate(direct)
            ]
            own = outs[self.transport.rank]
            # In place the two are the same memory, which `copy_` allows and packing does not.
            if (piece := source.view(start, start + size)) is None:
                source.read(start, own)
            else:
                own.copy_(piece)
            self.transport.gather(outs)
            for target, view, out in zip(targets, direct, outs, strict=True):
                if view is None:
                    self.transport.settle()
                    target.write(start, out)

    def all_to_all(self, sources: Sequence[FlatView], targets: Sequence[FlatView]) -> None:
        for start, size in self._cuts(sources[0]):
            pieces = [self._read(source, start, size, r) for r, source in enumerate(sources)]
            for target, piece in zip(targets, self.transport.scatter(pieces), strict=True):
                target.write(start, piece)

    def _cuts(self, flat: FlatView, shares: int = 1) -> list[tuple[int, int]]:
        """The start and size of each piece, when it takes this many ranks' shares of staging."""
        step = self.transport.capacity // self.transport.world_size // flat.dtype.itemsize * shares
        return [(start, min(step, flat.size - start)) for start in range(0, flat.size, step)]

    def _read(self, flat: FlatView, start: int, size: int, place: int = 0) -> Tensor:
        piece = flat.view(start, start + size)
        if piece is None:
            piece = flat.read(start, self._inputs.view(flat.dtype, place * size, size))
        return piece


def _upcoming(
    cuts: list[tuple[int, int]], index: int, in_place: Callable[[int, int], Pieces | None]
) -> list[Pieces]:
    """The pieces that follow cut `index`, up to the first that would have to be packed."""
    upcoming = []
    for cut in cuts[index + 1 : index + 1 + LOOK_AHEAD]:
        if (pieces := in_place(*cut)) is None:
            break
        upcoming.append(pieces)
    return upcoming
