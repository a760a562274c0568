"""From a quantised matrix to a plain one on CUDA, with the arguments and bits of `unpack_cpu`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_megatron._model.kernels.cuda import _store

_COLUMNS = 1024


def unpack(
    form: str, out: Tensor, codes: Tensor, scales: Tensor, bounds: Tensor, block: int, offset: int
) -> None:
    rows, width = out.shape[:-1].numel(), out.shape[-1]
    sizes = rows // (len(bounds) - 1), width, codes.shape[-1], scales.shape[-1]
    bits = out.view(torch.int16) if out.dtype == torch.bfloat16 else out
    with torch.cuda.device_of(out):
        unpack_row[rows, triton.cdiv(width, _COLUMNS)](
            bits, codes, scales, bounds, *sizes, offset, block, form, _COLUMNS
        )


@triton.jit
def _small_float(
    code: tl.tensor, BITS: tl.constexpr, FRACTION: tl.constexpr, BIAS: tl.constexpr
) -> tl.tensor:
    size = code & ((1 << (BITS - 1)) - 1)
    normal = ((size << (23 - FRACTION)) + ((127 - BIAS) << 23)).to(tl.float32, bitcast=True)
    small = size.to(tl.float32) * (1 / (1 << (BIAS - 1 + FRACTION)))
    value = tl.where(size >= 1 << FRACTION, normal, small)
    return value * tl.where(code >> (BITS - 1) != 0, -1.0, 1.0)


@triton.jit
def unpack_row(
    outs: tl.tensor, codes: tl.tensor, scales: tl.tensor, bounds: tl.tensor, height: tl.tensor,
    width: tl.tensor, stride: tl.tensor, blocks: tl.tensor, offset: tl.tensor,
    BLOCK: tl.constexpr, FORM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_used = tl.load(bounds + row // height) < tl.load(bounds + row // height + 1)
    mask = (at < width) & is_used
    stored = at + offset
    scale = tl.load(scales + row * blocks + stored // BLOCK, mask, other=0)
    if FORM == "mxfp4":
        pair = tl.load(codes + row * stride + stored // 2, mask, other=0).to(tl.int32)
        value = _small_float((pair >> (stored % 2 * 4)) & 15, 4, 1, 1)
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        code = tl.load(codes + row * stride + stored, mask, other=0).to(tl.int32)
        if FORM == "fp8":
            value = _small_float(code, 8, 3, 7)
        else:
            value = ((code ^ 128) - 128).to(tl.float32)
    _store(outs + row * width + at, value * scale, mask)
