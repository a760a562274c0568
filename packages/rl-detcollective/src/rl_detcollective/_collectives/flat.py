"""Tensors of any strides seen as one flat run, so that they can travel piece by piece."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

# Below this many elements a tensor, the calls that copy it take longer than a second copy would.
_TINY = 1024


class FlatView:
    """The elements of some tensors of one dtype, in row-major order, one tensor after another.

    A list may hold thousands, so the loops over it are left to torch and to Python's built-ins.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        sizes = list(map(Tensor.numel, tensors))
        self._tensors = list(itertools.compress(tensors, sizes))  # without the empty ones
        self._starts = [0, *itertools.accumulate(filter(None, sizes))]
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
        tensor = tensor if tensor.dim() == 1 else tensor.view(-1)
        return tensor if stop - start == end - first else tensor[start - first : stop - first]

    def read(self, start: int, buffer: Tensor) -> Tensor:
        boxes = self._boxes(start, start + len(buffer))
        if _are_vectors(boxes):
            torch.cat(boxes, out=buffer)
        elif len(buffer) < _TINY * len(boxes):
            buffer.copy_(_flatten_dense_tensors(boxes))
        elif boxes:
            torch._foreach_copy_(_unflatten_dense_tensors(buffer, boxes), boxes)
        return buffer

    def write(self, start: int, buffer: Tensor) -> None:
        boxes = self._boxes(start, start + len(buffer))
        if _are_vectors(boxes):
            torch.split_with_sizes_copy(buffer, list(map(Tensor.numel, boxes)), out=boxes)
        elif boxes:
            torch._foreach_copy_(boxes, _unflatten_dense_tensors(buffer, boxes))

    def _boxes(self, start: int, stop: int) -> list[Tensor]:
        """The views that hold these elements. Only the first and the last tensor may be cut."""
        if start == stop:
            return []
        first = bisect.bisect_right(self._starts, start) - 1
        last = bisect.bisect_left(self._starts, stop) - 1
        offset = self._starts[first]
        boxes = list(_boxes(self._tensors[first], start - offset, stop - offset))
        if last > first:
            boxes += self._tensors[first + 1 : last]
            boxes += _boxes(self._tensors[last], 0, stop - self._starts[last])
        return boxes


def _are_vectors(boxes: Sequence[Tensor]) -> bool:
    """These need no view of the buffer each, which takes longer to make than a tiny copy."""
    return set(map(Tensor.dim, boxes)) == {1}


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
