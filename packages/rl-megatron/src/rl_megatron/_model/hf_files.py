"""Filling a rank's parameters from the model's files, and from an adapter's."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_megatron._families.adapter import ADAPTER_HEAD, modules_of, peft_prefixes
from rl_megatron._families.blocks.model import SCORE_WEIGHT, STORED_HEAD
from rl_megatron._families.quantized import BLOCKS
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tensors import AdapterSpec, TensorSpec
from rl_megatron._model.packed import PackedMatrix
from rl_megatron._model.stored import StoredTensors
from rl_megatron._model.weights import Piece, Weight

# From a file, a tensor's name there and a box of it, to its values.
Read = Callable[[Path, str, Any], Tensor]


def load_weights(weights: Sequence[Weight], spec: ModelSpec, seed: int) -> None:
    """Read this rank's boxes, and no more. Padding, and a head that no file has, stay zero."""
    with StoredTensors(spec) as stored:
        read, opened = stored.read_plain, stored.opened
        factors = _first_factors(spec, spec.adapter, seed, read) if spec.adapter else {}
        head = {name: (spec.files[name], name) for name in spec.files.keys() & STORED_HEAD.values()}
        if spec.adapter and (file := spec.adapter.file) and ADAPTER_HEAD in opened(file).keys():  # noqa: SIM118
            head[SCORE_WEIGHT] = file, ADAPTER_HEAD
        for weight in weights:
            for piece in () if weight.is_borrowed else weight.pieces:
                if piece.name in factors:
                    piece.write(weight.param, factors[piece.name]()[piece.box])
                elif weight.packed_format:
                    _pack_into(
                        weight, piece, stored.pack(piece.tensor, piece.box, weight.packed_format)
                    )
                elif piece.tensor.stored and all(piece.shape) and not spec.is_generic:
                    piece.write(weight.param, piece.tensor.read(stored.read, piece.box))
                elif place := head.get(STORED_HEAD.get(piece.name, "")):
                    piece.write(weight.param, read(*place, slice(None)))
    if packed := [weight for weight in weights if weight.packed]:
        room = packed[0].param.new_empty(max(map(_room_for, packed)))
        for weight in packed:
            weight.room = room
            if not _is_table(weight):
                weight.param.data = room[: weight.param.numel()].view(weight.param.shape)


def _is_table(weight: Weight) -> bool:
    return weight.pieces[0].tensor.weight.kind == "table"


def _room_for(weight: Weight) -> int:
    """The head unpacks at least a row of its table at a time, or a block of its columns."""
    if not _is_table(weight):
        return weight.param.numel()
    return max(len(weight.param) * BLOCKS["int8"], weight.param.shape[1])


def _pack_into(weight: Weight, piece: Piece, part: PackedMatrix) -> None:
    if weight.packed is None:
        rows, device = weight.param.shape[:-1], weight.param.device
        codes, scales = (
            x.new_zeros(*rows, x.shape[-1], device=device) for x in (part.codes, part.scales)
        )
        weight.packed = dataclasses.replace(part, codes=codes, scales=scales)
    piece.write(weight.packed.codes, part.codes)
    piece.write(weight.packed.scales, part.scales)


def _first_factors(
    spec: ModelSpec, adapter: AdapterSpec, seed: int, read: Read
) -> dict[str, Callable[[], Tensor]]:
    """How to get each whole A and B that does not start as zeros."""

    def drawn(name: str, shape: tuple[int, ...]) -> Tensor:
        """PEFT's distribution, from a generator that no layout touches."""
        # NumPy keeps this stream the same in every release, and torch promises no such thing.
        raw = np.random.PCG64(zlib.crc32(f"{seed}/{name}".encode())).random_raw(math.prod(shape))
        uniform = torch.from_numpy((raw >> np.uint64(40)).astype(np.float32)) / (1 << 24)
        return (2 * uniform.view(shape) - 1) * (1 / math.sqrt(shape[-1]))

    def stored_a(file: Path, prefix: str, shape: tuple[int, ...]) -> Tensor:
        return read(file, f"{prefix}.lora_A.weight", slice(None)).view(shape)

    def stored_b(file: Path, prefix: str, first: int, b: TensorSpec) -> Tensor:
        rows = read(file, f"{prefix}.lora_B.weight", slice(first, first + b.shape[-2]))
        if b.weight.sharding == "expert":  # PEFT has the experts innermost
            return rows.view(*b.shape[1:], -1).movedim(2, 0)
        return rows

    found: dict[str, Callable[[], Tensor]] = {}
    modules, file = modules_of(spec), adapter.file
    for module, prefix in peft_prefixes(spec, adapter).items():
        row = 0
        for a, b in map(adapter.factors, modules[module]):
            found[a.name] = functools.partial(drawn, a.name, a.shape)
            if file is not None:
                found[a.name] = functools.partial(stored_a, file, prefix, a.shape)
                found[b.name] = functools.partial(stored_b, file, prefix, row, b)
            row += b.shape[-2]
    return found
