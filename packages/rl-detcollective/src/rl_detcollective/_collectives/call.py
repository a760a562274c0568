"""One call on one rank: what it tells the other ranks, and how its tensors travel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._transports.notes import OrderMismatch, call_note, in_order
from . import arguments
from .arguments import Operation, Tensors
from .flat import FlatView
from .pieces import Combine, PieceByPiece


class _CallPlan(NamedTuple):
    """What follows from the inputs' dtypes and shapes, which training repeats in every step."""

    note: bytes
    result_shapes: list[tuple[int, ...]]
    # The places in the list of each dtype's tensors. They travel together, which saves waits.
    messages: list[list[int]]


@functools.lru_cache(maxsize=1024)
def _plan(
    operation: Operation, label: str, ranks: int, dtypes: tuple[torch.dtype, ...],
    shapes: tuple[torch.Size, ...],
) -> _CallPlan:  # fmt: skip
    tensors = list(zip(dtypes, shapes, strict=True))
    result_shapes = [arguments.result_shape(operation, *tensor, ranks) for tensor in tensors]
    by_dtype: dict[torch.dtype, list[int]] = {}
    for place, dtype in enumerate(dtypes):
        by_dtype.setdefault(dtype, []).append(place)
    return _CallPlan(call_note(label, tensors), result_shapes, list(by_dtype.values()))


class CollectiveCall:
    """Making one checks its arguments, and allocates the results if there is no `out`."""

    def __init__(
        self, operation: Operation, label: str, combine: Combine, x: Tensors, out: Tensors | None,
        device: torch.device, rank: int, ranks: int,
    ) -> None:  # fmt: skip
        inputs = arguments.checked(x, device)
        dtypes = tuple([t.dtype for t in inputs])
        plan = _plan(operation, label, ranks, dtypes, tuple([t.shape for t in inputs]))
        if out is None:
            outs = list(map(Tensor.new_empty, inputs, plan.result_shapes))
            out = outs[0] if isinstance(x, Tensor) else outs
        elif out is x and operation == "all_reduce":
            outs = inputs
            arguments.check_writable(outs)
        else:
            outs = arguments.checked(out, device)
            arguments.check_outputs(outs, dtypes, plan.result_shapes)
            inputs = arguments.safe_to_read(inputs, outs, rank)
        self.result: Tensors = out
        self.tensors = inputs + outs
        self._operation = operation
        self._combine = combine
        self._plan = plan
        self._inputs = inputs
        self._outs = outs
        # A sum treats all elements alike, so they need not travel in row-major order.
        self._orders = _memory_orders(inputs, outs) if operation == "all_reduce" else {}

    def announce(self, pieces: PieceByPiece) -> None:
        """The ranks compare notes first, so that unequal calls raise and do not corrupt or hang."""
        try:
            pieces.transport.announce(in_order(self._plan.note, self._orders))
        except OrderMismatch:
            self._announce_row_major(pieces)

    def move(self, pieces: PieceByPiece) -> None:
        try:
            self._move(pieces)
        except OrderMismatch:  # which comes before anything is written
            self._announce_row_major(pieces)
            self._move(pieces)

    def _announce_row_major(self, pieces: PieceByPiece) -> None:
        """The ranks' strides differ. All have seen the same notes, so all start again."""
        self._orders = {}
        pieces.transport.announce(self._plan.note)

    def _move(self, pieces: PieceByPiece) -> None:
        ranks = pieces.transport.world_size
        inputs = self._permuted(self._inputs)
        outs = inputs if self._outs is self._inputs else self._permuted(self._outs)
        for places in self._plan.messages:
            sources = [inputs[place] for place in places]
            targets = [outs[place] for place in places]
            if self._operation == "all_reduce":
                source = FlatView(sources)
                target = source if outs is inputs else FlatView(targets)
                pieces.all_reduce(source, target, self._combine)
            elif self._operation == "reduce_scatter":
                pieces.reduce_scatter(_shares(sources, ranks), FlatView(targets), self._combine)
            elif self._operation == "all_to_all":
                pieces.all_to_all(_shares(sources, ranks), _shares(targets, ranks))
            else:
                pieces.all_gather(FlatView(sources), _shares(targets, ranks))
        pieces.transport.settle()

    def _permuted(self, tensors: list[Tensor]) -> list[Tensor]:
        tensors = tensors.copy()
        for place, order in self._orders.items():
            tensors[place] = tensors[place].permute(order)
        return tensors


def _memory_orders(inputs: Sequence[Tensor], outs: Sequence[Tensor]) -> dict[int, list[int]]:
    """By their place, the dimensions from outermost to innermost of tensors such as transposes."""
    orders = {}
    for place, out in enumerate(outs):
        if not out.is_contiguous() and out.stride() == inputs[place].stride():
            order = sorted(range(out.dim()), key=out.stride, reverse=True)
            if order != sorted(order):
                orders[place] = order
    return orders


def _shares(tensors: list[Tensor], ranks: int) -> list[FlatView]:
    splits = [tensor.tensor_split(ranks) for tensor in tensors]
    return [FlatView(share) for share in zip(*splits, strict=True)]
