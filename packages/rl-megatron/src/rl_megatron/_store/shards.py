"""A checkpoint's safetensors files, in the format of `torch.distributed.checkpoint`.

Its planner does the resharding. Its own writer and loader are not used: they take DTensors, while
Megatron's parameters stack parts of several tensors, and the loader does not notice a missing part.
"""

import functools
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from rl_megatron._dist.folders import Files

SHARD_PREFIX = "shard-"
_FILE_BYTES = 256 << 20  # safetensors may hold a whole file in memory while it writes
_OFFSETS = "DCP_SHARDING_INFO"


@dataclass(frozen=True)
class Chunk:
    """A rectangular part of a tensor, and its first index along each dimension."""

    offsets: list[int]
    values: Tensor


def shard_files(chunks: Iterable[tuple[str, Chunk]], rank: int) -> Files:
    """The files that hold this rank's chunks."""
    contents: list[dict[str, Chunk]] = []
    size = _FILE_BYTES
    for key, chunk in chunks:
        if size >= _FILE_BYTES:
            contents.append({})
            size = 0
        contents[-1][key] = chunk
        size += chunk.values.nbytes
    name = f"{SHARD_PREFIX}{rank + 1:05d}-model-{{:05d}}-of-{len(contents):05d}.safetensors"
    return {name.format(at): functools.partial(_write, some) for at, some in enumerate(contents, 1)}


def _write(chunks: dict[str, Chunk], path: Path) -> None:
    offsets = json.dumps({key: {"saved_offsets": chunk.offsets} for key, chunk in chunks.items()})
    metadata = {"format": "pt", "DCP_VERSION": "1.0", _OFFSETS: offsets}
    save_file({key: x.values.cpu().contiguous() for key, x in chunks.items()}, path, metadata)
    chunks.clear()  # frees the copy


class ShardReader:
    """Reads any part of a tensor, however the ranks that saved it had cut it."""

    def __init__(self, files: Iterable[Any]) -> None:
        self._tensors: dict[str, TensorStorageMetadata] = {}
        self._files: dict[tuple[str, Size | None], Any] = {}
        for file in files:
            for key, entry in json.loads(file.metadata()[_OFFSETS]).items():
                offsets = Size(entry["saved_offsets"])
                sizes = Size(file.get_slice(key).get_shape())
                ends = Size(map(operator.add, offsets, sizes))
                first = TensorStorageMetadata(TensorProperties(), ends, [])
                tensor = self._tensors.setdefault(key, first)
                tensor.size = Size(map(max, tensor.size, ends))
                tensor.chunks.append(ChunkStorageMetadata(offsets, sizes))
                self._files[key, offsets] = file

    def read(self, key: str, box: Sequence[slice]) -> Tensor:
        values = torch.empty([side.stop - side.start for side in box], dtype=torch.float32)
        wanted = ChunkStorageMetadata(Size(side.start for side in box), values.shape)
        filled = 0
        if key in self._tensors:
            for item in create_read_items_for_chunk_list(key, self._tensors[key], [wanted]):
                stored = self._files[key, item.storage_index.offset].get_slice(key)
                part = stored[_slices(item.storage_offsets, item.lengths)]
                values[_slices(item.dest_offsets, item.lengths)] = part
                filled += part.numel()
        if filled != values.numel():
            raise ValueError(f"a part of {key} is missing")
        return values

    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in sorted(self._tensors.items()):
            yield key, self.read(key, [slice(0, size) for size in tensor.size])


@contextmanager
def open_shards(paths: Iterable[Path]) -> Iterator[ShardReader]:
    with ExitStack() as stack:
        yield ShardReader(stack.enter_context(safe_open(path, "pt")) for path in paths)


def _slices(offsets: Size, lengths: Size) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, lengths, strict=True))
