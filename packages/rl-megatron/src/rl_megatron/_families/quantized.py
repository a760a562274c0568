"""Quantised checkpoints: which stored tensors make up each matrix, and what stays quantised."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rl_megatron._errors import InputError

Format = Literal["fp8", "mxfp4", "int8"]
# The neighbours in a row that share a scale. A checkpoint's FP8 may have another number.
BLOCKS: dict[Format, int] = {"fp8": 128, "mxfp4": 32, "int8": 128}
# With the scales, of which every row has its own in memory.
ELEMENT_BYTES: dict[Format, float] = {"fp8": 1 + 4 / 128, "mxfp4": 17 / 32, "int8": 1 + 4 / 128}
FORMATS_BY_BITS: dict[int, Format] = {8: "int8", 4: "mxfp4"}  # for `lora.quantize`


class Quantized(NamedTuple):
    """How a stored matrix is quantised.

    Attributes:
        codes, scales: The names of its two tensors in the files.
        block: The rows and the columns that share a scale, or `None` if the whole matrix does.
    """

    format: Format
    codes: str
    scales: str
    block: tuple[int, int] | None


def quantization_in(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A config's table for it, which may be empty. One that we cannot read is refused."""
    inner = config.get("text_config") or {}
    table = config.get("quantization_config") or inner.get("quantization_config") or {}
    method = table.get("quant_method") if isinstance(table, dict) else None
    if table and method not in ("fp8", "mxfp4"):
        raise InputError(
            f"quantization_config with quant_method = {json.dumps(method)} is not supported; "
            '"fp8" and "mxfp4" are'
        )
    block = table.get("weight_block_size")
    is_pair = isinstance(block, list) and len(block) == 2
    if block is not None and not (is_pair and all(type(x) is int and x > 0 for x in block)):
        raise InputError(
            f"weight_block_size must be two positive integers, not {json.dumps(block)}"
        )
    return table


def find_quantized(
    config: Mapping[str, Any], files: dict[str, Path], shapes: dict[str, tuple[int, ...]]
) -> dict[str, Quantized]:
    """The quantised matrices. In `files` and `shapes` each then stands as if it were plain."""
    table = quantization_in(config)
    found = {}
    for name in list(shapes) if table else ():
        if table["quant_method"] == "mxfp4" and name.endswith("_blocks"):
            plain = name.removesuffix("_blocks")
            found[plain] = _mxfp4(plain, files, shapes)
        elif table["quant_method"] == "fp8" and f"{name}_scale_inv" in shapes:
            found[name] = _fp8(name, table.get("weight_block_size"), files, shapes)
        elif name.endswith("activation_scale"):  # we never quantise activations
            del shapes[name]
    return found


def _fp8(
    name: str, block: list[int] | None, files: dict[str, Path], shapes: dict[str, tuple[int, ...]]
) -> Quantized:
    scales = f"{name}_scale_inv"
    shape, found = shapes[name], shapes.pop(scales)
    if len(shape) < 2:
        raise InputError(f"{files[name]}: {name} has a scale, and is no matrix")
    *experts, rows, columns = shape
    if math.prod(found) == math.prod(experts) and not block:
        return Quantized("fp8", name, scales, None)
    height, width = block or (BLOCKS["fp8"],) * 2
    if found != (expected := (*experts, -(-rows // height), -(-columns // width))):
        raise InputError(
            f"{files[scales]}: {scales} has shape {list(found)}; blocks of {height} × {width} "
            f"imply {list(expected)}"
        )
    return Quantized("fp8", name, scales, (height, width))


def _mxfp4(name: str, files: dict[str, Path], shapes: dict[str, tuple[int, ...]]) -> Quantized:
    """Its blocks are `[experts, outputs, inputs / 32, 16]`, though the plain form is transposed."""
    codes, scales = f"{name}_blocks", f"{name}_scales"
    shape, block = shapes.pop(codes), BLOCKS["mxfp4"]
    if len(shape) != 4 or 2 * shape[3] != block or shapes.pop(scales, None) != shape[:3]:
        raise InputError(
            f"{files[codes]}: {codes} must be [experts, outputs, blocks, 16], with {scales} of "
            "the first three sizes"
        )
    shapes[name] = shape[0], shape[2] * block, shape[1]
    files[name] = files[codes]
    return Quantized("mxfp4", codes, scales, (1, block))
