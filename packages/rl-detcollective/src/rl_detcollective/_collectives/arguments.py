"""Checking a call's tensors."""

import bisect
import itertools
import operator
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .._transports.notes import describe
from .._tree.api import require_summable

Tensors = Tensor | Sequence[Tensor]
Operation = Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all"]


def checked(tensors: Tensors, device: torch.device) -> list[Tensor]:
    found = []
    for tensor in tensors if isinstance(tensors, list | tuple) else [tensors]:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor or a list of them, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError("only dense tensors are supported")
        if tensor.device != device:
            raise ValueError(f"a tensor is on {tensor.device} but the collective is on {device}")
        found.append(tensor)
    return found


def result_shape(
    operation: Operation, dtype: torch.dtype, shape: torch.Size, ranks: int
) -> tuple[int, ...]:
    if operation == "all_gather":
        return (shape[0] * ranks, *shape[1:]) if shape else (ranks,)
    if operation != "all_to_all":
        require_summable(dtype)
    if operation == "all_reduce":
        return tuple(shape)  # which torch reads faster than its own `Size`
    if not shape or shape[0] % ranks:
        raise ValueError(
            f"shape {tuple(shape)} does not split along dimension 0 over {ranks} ranks"
        )
    return tuple(shape) if operation == "all_to_all" else (shape[0] // ranks, *shape[1:])


def check_outputs(
    outs: Sequence[Tensor], dtypes: Sequence[torch.dtype], shapes: Sequence[tuple[int, ...]]
) -> None:
    if len(outs) != len(shapes):
        raise ValueError(f"out has {len(outs)} tensors for {len(shapes)} inputs")
    for out, dtype, shape in zip(outs, dtypes, shapes, strict=True):
        if out.shape != shape or out.dtype != dtype:
            raise ValueError(
                f"out must be {describe(dtype, shape)}, not {describe(out.dtype, out.shape)}"
            )
    check_writable(outs)


def check_writable(outs: Sequence[Tensor]) -> None:
    for out in itertools.filterfalse(Tensor.is_contiguous, outs):
        sides = zip(out.shape, out.stride(), strict=True)
        if any(size > 1 and stride == 0 for size, stride in sides):
            raise ValueError("out is expanded, so its elements share memory")
    # An empty tensor's address is 0.
    addresses = list(filter(None, map(Tensor.data_ptr, outs)))
    if len(set(addresses)) < len(addresses):
        raise ValueError("two tensors of out share memory")


def safe_to_read(inputs: list[Tensor], outs: Sequence[Tensor], rank: int) -> list[Tensor]:
    """Each input, or its copy if writing a piece of `outs` could change a piece still unread."""
    if all(map(operator.is_, inputs, outs)):
        return inputs
    starts, stops = map(sorted, _spans(outs))
    safe = inputs.copy()
    for place, (start, stop) in enumerate(zip(*_spans(inputs), strict=True)):
        # The outputs that start before its end, less those that end before its start.
        overlaps = bisect.bisect_left(starts, stop) - bisect.bisect_right(stops, start)
        if overlaps > 1 or (overlaps == 1 and not _in_place(inputs[place], outs[place], rank)):
            safe[place] = inputs[place].clone()
    return safe


def _spans(tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    """Where each one's memory starts, and where it stops. An empty one lies at 0."""
    starts = list(map(Tensor.data_ptr, tensors))
    lengths = [x.nbytes if x.is_contiguous() else _strided_bytes(x) for x in tensors]
    return starts, list(map(operator.add, starts, lengths))


def _strided_bytes(tensor: Tensor) -> int:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _in_place(x: Tensor, out: Tensor, rank: int) -> bool:
    """Whether the two are the same elements, or one is this rank's share of the other."""
    # A piece is read before the same piece is written, so these two overlaps are safe.
    if x.shape == out.shape:
        return x.data_ptr() == out.data_ptr() and x.stride() == out.stride()
    part, whole = sorted((x, out), key=Tensor.numel)
    own = whole.data_ptr() + rank * part.nbytes
    return x.is_contiguous() and out.is_contiguous() and part.data_ptr() == own
