"""Reading boxes of a model's stored tensors, plain or quantised."""

import contextlib
import functools
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from rl_megatron._errors import InputError
from rl_megatron._families.quantized import BLOCKS, Format, Quantized
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tensors import Box, TensorSpec
from rl_megatron._model.packed import PackedMatrix


class StoredTensors(contextlib.ExitStack):
    """A context in which each file is opened once."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self._spec = spec
        self.opened = functools.cache(lambda path: self.enter_context(safe_open(path, "pt")))

    def read_plain(self, path: Path, name: str, box: Any) -> Tensor:
        values = self.opened(path).get_slice(name)[box]
        if not values.is_floating_point() or values.itemsize < 2:
            raise InputError(
                f"{path}: {name} is {values.dtype}. Quantised weights are read only with their "
                "scales, and a quantization_config of fp8 or mxfp4"
            )
        if not all(end.isfinite() for end in values.aminmax()):
            raise InputError(f"{path}: {name} holds a value that is not finite")
        return values

    def read(self, name: str, box: Box) -> Tensor:
        """A box of one of the model's tensors. A quantised one comes as float32."""
        if (quantized := self._spec.quantized.get(name)) is None:
            return self.read_plain(self._spec.files[name], name, box)
        # MXFP4 blocks are [outputs, inputs], and the plain tensor is [inputs, outputs].
        is_transposed = quantized.format == "mxfp4"
        box = _swapped(box) if is_transposed else box
        out = torch.empty([side.stop - side.start for side in box])
        self._read_packed(quantized, box).unpack(out)
        return out.mT if is_transposed else out

    def pack(self, tensor: TensorSpec, box: Box, form: Format) -> PackedMatrix:
        """A box of a matrix as it is stored, or else quantised now to that format."""
        quantized = self._spec.quantized
        if tensor.stored[0] in quantized and quantized[tensor.stored[0]].format == form:
            sides = list(box)
            sides[-2] = slice(*(tensor.first_row + x for x in (box[-2].start, box[-2].stop)))
            if not tensor.is_stored_by_expert:
                return self._read_packed(quantized[tensor.stored[0]], tuple(sides))
            each = [
                self._read_packed(quantized[x], tuple(sides[1:])) for x in tensor.stored[box[0]]
            ]
            codes = torch.stack([x.codes for x in each])
            scales = torch.stack([x.scales for x in each])
            return PackedMatrix(form, codes, scales, each[0].block, each[0].offset)
        # Blocks lie where they do in the whole matrix, so that the layout changes no value.
        columns = _whole_blocks(box[-1], BLOCKS[form], tensor.shape[-1])
        values = torch.empty(0, tensor.shape[-1])  # a rank's share of a table may be all padding
        if box[0].start < box[0].stop:
            values = tensor.read(self.read, (*box[:-1], columns))
        return PackedMatrix.quantize(values, form, box[-1].start - columns.start)

    def _read_packed(self, quantized: Quantized, box: Box) -> PackedMatrix:
        """`box` is of `[outputs, inputs]`, perhaps after the experts."""
        form, codes_name, scales_name, shape = quantized
        path, scales_path = self._spec.files[codes_name], self._spec.files[scales_name]
        stored = self.opened(path).get_slice(codes_name)
        height, block = shape or (stored.get_shape()[-2], BLOCKS[form])
        first, end = box[-1].start // block, -(-box[-1].stop // block)
        if form == "mxfp4":
            blocks = *box[:-1], slice(first, end)
            codes = stored[blocks].flatten(-2)
            scales = self.opened(scales_path).get_slice(scales_name)[blocks]
            dtypes = codes.dtype == scales.dtype == torch.uint8
            # An exponent of 255 is NaN, and the codes have none.
            is_finite = dtypes and scales.max() < 255
        else:
            codes = stored[(*box[:-1], _whole_blocks(box[-1], block, stored.get_shape()[-1]))]
            scales = self.opened(scales_path).get_tensor(scales_name)
            dtypes = codes.dtype == torch.float8_e4m3fn and scales.is_floating_point()
            if shape is None:
                scales = scales.reshape(*stored.get_shape()[:-2], 1, 1)
                scales = scales.expand(*scales.shape[:-1], end)
            # Each row gets its own copy of its scales, so that TP and a Stack may cut anywhere.
            rows = torch.arange(box[-2].start, box[-2].stop) // height
            scales = scales.float()[box[:-2]][..., rows, first:end]
            codes = codes.view(torch.uint8)
            # E4M3 has no infinity, and its NaN has all seven low bits set.
            is_finite = scales.isfinite().all() and (codes & 127).max() < 127
        if not dtypes:
            raise InputError(f"{path}: {codes_name} and its scales do not have {form}'s dtypes")
        if not is_finite:
            raise InputError(f"{path}: {codes_name} or its scales hold a value that is not finite")
        return PackedMatrix(form, codes, scales, block, box[-1].start - first * block)


def constant_checksums(spec: ModelSpec) -> list[int]:
    """Of the weights that are never trained. By value, as a run's own `hf/` has them too."""
    constants = [tensor for tensor in spec.tensors.values() if not tensor.weight.trained]
    with StoredTensors(spec) as stored:
        return [zlib.crc32(x.read(stored.read).float().numpy().tobytes()) for x in constants]


def _whole_blocks(columns: slice, block: int, width: int) -> slice:
    return slice(columns.start // block * block, min(-(-columns.stop // block) * block, width))


def _swapped(box: Box) -> Box:
    return *box[:-2], box[-1], box[-2]
