"""Filling a rank's parameters from the model's files, and from an adapter's."""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from rl_megatron._errors import InputError
from rl_megatron._families.adapter import ADAPTER_HEAD, modules_of, peft_prefixes
from rl_megatron._families.blocks.model import SCORE_WEIGHT, STORED_HEAD
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tensors import AdapterSpec, TensorSpec
from rl_megatron._model.weights import Weight

# From a file, a tensor's name there and a box of it, to its values.
Read = Callable[[Path, str, Any], Tensor]


def load_weights(weights: Sequence[Weight], spec: ModelSpec, seed: int) -> None:
    """Read this rank's boxes, and no more. Padding, and a head that no file has, stay zero."""
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda path: stack.enter_context(safe_open(path, framework="pt")))

        def read(path: Path, name: str, box: Any) -> Tensor:
            values = opened(path).get_slice(name)[box]
            if not values.is_floating_point() or values.itemsize < 2:
                raise InputError(
                    f"{path}: {name} is {values.dtype}; quantised weights are not read"
                )
            if not all(end.isfinite() for end in values.aminmax()):
                raise InputError(f"{path}: {name} holds a value that is not finite")
            return values

        factors = _first_factors(spec, spec.adapter, seed, read) if spec.adapter else {}
        head = {name: (spec.files[name], name) for name in spec.files.keys() & STORED_HEAD.values()}
        if spec.adapter and (file := spec.adapter.file) and ADAPTER_HEAD in opened(file).keys():  # noqa: SIM118
            head[SCORE_WEIGHT] = file, ADAPTER_HEAD
        for weight in weights:
            for piece in () if weight.is_borrowed else weight.pieces:
                if piece.name in factors:
                    piece.write(weight.param, factors[piece.name]()[piece.box])
                elif piece.tensor.stored and all(piece.shape) and not spec.is_generic:
                    values = piece.tensor.read(
                        lambda x, box: read(spec.files[x], x, box), piece.box
                    )
                    piece.write(weight.param, values)
                elif place := head.get(STORED_HEAD.get(piece.name, "")):
                    piece.write(weight.param, read(*place, slice(None)))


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
