"""Boxes of tensors in safetensors files, laid out as `torch.distributed.checkpoint` does."""

import functools
import json
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rl_megatron._dist.folders import Files

SHARD_PREFIX = "shard-"
_FILE_BYTES = 256 << 20
_OFFSETS = "DCP_SHARDING_INFO"


@dataclass(frozen=True)
class Box:
    """A part of a tensor, and its first index along each of that tensor's dimensions."""

    corner: list[int]
    values: Tensor

    @classmethod
    def copied(cls, sides: Sequence[slice], values: Tensor) -> "Box":
        copy = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return cls([side.start for side in sides], copy)


def box_files(boxes: Iterable[tuple[str, Box]], rank: int) -> Files:
    contents: list[dict[str, Box]] = []
    size = _FILE_BYTES
    for key, box in boxes:
        if size >= _FILE_BYTES:
            contents.append({})
            size = 0
        contents[-1][key], size = box, size + box.values.nbytes
    name = f"{SHARD_PREFIX}{rank + 1:05d}-model-{{:05d}}-of-{len(contents):05d}.safetensors"
    return {name.format(at): functools.partial(_write, some) for at, some in enumerate(contents, 1)}


def _write(boxes: dict[str, Box], path: Path) -> None:
    offsets = json.dumps({key: {"saved_offsets": box.corner} for key, box in boxes.items()})
    metadata = {"format": "pt", "DCP_VERSION": "1.0", _OFFSETS: offsets}
    save_file({key: box.values for key, box in boxes.items()}, path, metadata)
    boxes.clear()  # the copy has served


class StoredBoxes:
    """Reads any box of a tensor from those that were stored, whatever their cuts."""

    def __init__(self, files: Iterable[Any]) -> None:
        self._stored: dict[str, list[tuple[Any, list[int]]]] = {}
        for file in files:
            for key, entry in json.loads(file.metadata()[_OFFSETS]).items():
                self._stored.setdefault(key, []).append((file, entry["saved_offsets"]))

    def read(self, key: str, sides: Sequence[slice]) -> Tensor:
        values = torch.empty([side.stop - side.start for side in sides], dtype=torch.float32)
        filled = 0
        for file, corner in self._stored.get(key, ()):
            stored = file.get_slice(key)
            shared = [
                (max(side.start, first), min(side.stop, first + size))
                for side, first, size in zip(sides, corner, stored.get_shape(), strict=True)
            ]
            if all(start < stop for start, stop in shared):
                here = _counted_from([side.start for side in sides], shared)
                values[here] = stored[_counted_from(corner, shared)]
                filled += math.prod(stop - start for start, stop in shared)
        if filled != values.numel():
            raise ValueError(f"a part of {key} is missing")
        return values

    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for key, boxes in sorted(self._stored.items()):
            ends = (
                map(operator.add, corner, file.get_slice(key).get_shape()) for file, corner in boxes
            )
            yield key, self.read(key, [slice(0, max(side)) for side in zip(*ends, strict=True)])


@contextmanager
def open_boxes(paths: Iterable[Path]) -> Iterator[StoredBoxes]:
    with ExitStack() as stack:
        yield StoredBoxes(stack.enter_context(safe_open(path, "pt")) for path in paths)


def _counted_from(corner: Sequence[int], spans: Sequence[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(a - first, b - first) for first, (a, b) in zip(corner, spans, strict=True))
