"""Checking a call's tensors."""

import bisect
import operator
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .._transports.notes import describe
from .._tree.api import require_summable

Tensors = Tensor | Sequence[Tensor]
Operation = Literal["all_reduce", "reduce_scatter", "all_gather"]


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


def result_shape(operation: Operation, x: Tensor, ranks: int) -> tuple[int, ...]:
    shape = x.shape
    if operation == "all_gather":
        return (shape[0] * ranks, *shape[1:]) if shape else (ranks,)
    require_summable(x.dtype)
    if operation == "all_reduce":
        return shape
    if not shape or shape[0] % ranks:
        raise ValueError(
            f"shape {tuple(shape)} does not split along dimension 0 over {ranks} ranks"
        )
    return (shape[0] // ranks, *shape[1:])


def check_outputs(
    outs: Sequence[Tensor], inputs: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]
) -> None:
    if len(outs) != len(inputs):
        raise ValueError(f"out has {len(outs)} tensors for {len(inputs)} inputs")
    for out, x, shape in zip(outs, inputs, shapes, strict=True):
        if out.shape != shape or out.dtype != x.dtype:
            raise ValueError(
                f"out must be {describe(x.dtype, shape)}, not {describe(out.dtype, out.shape)}"
            )
        if not out.is_contiguous() and any(
            size > 1 and stride == 0 for size, stride in zip(shape, out.stride(), strict=True)
        ):
            raise ValueError("out is expanded, so its elements share memory")
    if len(outs) > 1:
        addresses = [out.data_ptr() for out in outs if out.numel()]
        if len(set(addresses)) < len(addresses):
            raise ValueError("two tensors of out share memory")


def safe_to_read(inputs: Sequence[Tensor], outs: Sequence[Tensor], rank: int) -> list[Tensor]:
    """Each input, or its copy if writing a piece of `outs` could change a piece still unread."""
    if all(map(operator.is_, inputs, outs)):
        return list(inputs)
    spans = [_span(out) for out in outs if out.numel()]
    starts = sorted(start for start, _ in spans)
    stops = sorted(stop for _, stop in spans)

    def is_safe(x: Tensor, out: Tensor) -> bool:
        if x is out or x.numel() == 0:
            return True
        start, stop = _span(x)
        # The outputs that start before its end, less those that end before its start.
        overlaps = bisect.bisect_left(starts, stop) - bisect.bisect_right(stops, start)
        return overlaps == 0 or (overlaps == 1 and _in_place(x, out, rank))

    return [x if is_safe(x, out) else x.clone() for x, out in zip(inputs, outs, strict=True)]


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _in_place(x: Tensor, out: Tensor, rank: int) -> bool:
    """Whether the two are the same elements, or one is this rank's share of the other."""
    # A piece is read before the same piece is written, so these two overlaps are safe.
    if x.shape == out.shape:
        return x.data_ptr() == out.data_ptr() and x.stride() == out.stride()
    part, whole = sorted((x, out), key=Tensor.numel)
    own = whole.data_ptr() + rank * part.nbytes
    return x.is_contiguous() and out.is_contiguous() and part.data_ptr() == own
