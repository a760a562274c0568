"""Tensors of any strides seen as one flat run, so that they can travel piece by piece."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class FlatView:
    """The elements of some tensors of one dtype, in row-major order, one tensor after another."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [t.view(-1) if t.dim() != 1 and t.is_contiguous() else t for t in tensors]
        self._starts = [0, *itertools.accumulate(map(Tensor.numel, tensors))]
        self.size = self._starts[-1]
        self.dtype = tensors[0].dtype

    def view(self, start: int, stop: int) -> Tensor | None:
        """These elements themselves, if they lie side by side in memory."""
        index = bisect.bisect_right(self._starts, start) - 1
        tensor = self._tensors[index]
        first = self._starts[index]
        end = self._starts[index + 1]
        if stop > end or not tensor.is_contiguous():
            return None
        return tensor if stop - start == end - first else tensor[start - first : stop - first]

    def read(self, start: int, buffer: Tensor) -> Tensor:
        boxes, packed = self._boxes_and_places(start, buffer)
        _copy_each(packed, boxes)
        return buffer

    def write(self, start: int, buffer: Tensor) -> None:
        _copy_each(*self._boxes_and_places(start, buffer))

    def _boxes_and_places(self, start: int, buffer: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The views that hold the elements from `start` on, and the part of `buffer` for each."""
        stop = start + buffer.numel()
        boxes: list[Tensor] = []
        index = bisect.bisect_right(self._starts, start) - 1
        while (first := self._starts[index]) < stop:
            boxes += _boxes(self._tensors[index], max(start - first, 0), stop - first)
            index += 1
        parts = buffer.split_with_sizes(list(map(Tensor.numel, boxes)))
        pairs = zip(parts, boxes, strict=True)
        return boxes, [part if box.dim() == 1 else part.view(box.shape) for part, box in pairs]


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:  # torch refuses empty lists
        torch._foreach_copy_(targets, sources)


def _boxes(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """The few rectangular views that together hold a range of a tensor's elements, in order."""
    size = tensor.numel()
    stop = min(stop, size)
    if start >= stop:
        return
    if stop - start == size:
        yield tensor
        return
    width = size // tensor.shape[0]
    first_whole, last_whole = -(-start // width), stop // width
    if start % width:
        row = start // width
        yield from _boxes(tensor[row], start - row * width, stop - row * width)
    if first_whole < last_whole:
        yield tensor[first_whole:last_whole]
    if stop % width and last_whole >= first_whole:
        yield from _boxes(tensor[last_whole], 0, stop % width)
