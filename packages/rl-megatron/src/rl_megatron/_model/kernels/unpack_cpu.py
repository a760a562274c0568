"""From a quantised matrix to a plain one, on a CPU. `PackedMatrix` describes the arguments."""

from typing import Any

import numpy as np
from numpy import float32, int32, ndarray
from torch import Tensor

from rl_megatron._model.kernels.cpu_rows import RowKernel, helper, narrow, row_of
from rl_ppo_fused._runtime.memory import reinterpret


@helper
def _small_float(code: Any, bits: int, fraction: int, bias: int) -> float32:
    """A float of that many bits in all, and in its fraction. It has no infinity."""
    size = int32(code & ((1 << (bits - 1)) - 1))
    normal = reinterpret(int32((size << (23 - fraction)) + ((127 - bias) << 23)))
    small = float32(size) * float32(1 / (1 << (bias - 1 + fraction)))
    value = normal if size >= 1 << fraction else small
    return -value if code >> (bits - 1) else value


def _bytes(
    first: int, end: int, outs: ndarray, codes: ndarray, scales: ndarray, bounds: ndarray,
    height: int, width: int, stride: int, blocks: int, block: int, offset: int, is_float: int,
) -> None:  # fmt: skip
    for row in range(first, end):
        if bounds[row // height] == bounds[row // height + 1]:
            continue
        for at in range(blocks):
            start, stop = max(at * block - offset, 0), min((at + 1) * block - offset, width)
            given = row_of(codes, row, stride)[offset + start : offset + stop]
            out = row_of(outs, row, width)[start:stop]
            scale = scales[row * blocks + at]
            if is_float:
                for i in range(len(out)):
                    out[i] = narrow(_small_float(given[i], 8, 3, 7) * scale, out)
            else:
                for i in range(len(out)):
                    out[i] = narrow(float32(np.int8(given[i])) * scale, out)


def _nibbles(
    first: int, end: int, outs: ndarray, codes: ndarray, scales: ndarray, bounds: ndarray,
    height: int, width: int, stride: int, blocks: int, offset: int,
) -> None:  # fmt: skip
    # A block is too short to be a vectorised loop, so each step takes the whole row.
    spread = np.empty(2 * stride, np.uint8)
    factors = np.empty(2 * stride, float32)
    for row in range(first, end):
        if bounds[row // height] == bounds[row // height + 1]:
            continue
        given = row_of(codes, row, stride)
        for i in range(stride):
            spread[2 * i] = given[i] & 15
            spread[2 * i + 1] = given[i] >> 4
        for at in range(blocks):
            # A scale is an exponent. The lowest is 2**-127, which float32 holds as a fraction.
            bits = int(scales[row * blocks + at]) << 23
            scale = reinterpret(int32(max(bits, 1 << 22)))
            same = row_of(factors, at, 32)
            for i in range(32):
                same[i] = scale
        own, own_factors = spread[offset:], factors[offset:]
        out = row_of(outs, row, width)
        for i in range(width):
            out[i] = narrow(_small_float(own[i], 4, 1, 1) * own_factors[i], out)


_BYTES, _NIBBLES = RowKernel(_bytes), RowKernel(_nibbles)


def unpack(
    form: str, out: Tensor, codes: Tensor, scales: Tensor, bounds: Tensor, block: int, offset: int
) -> None:
    tensors = out, codes, scales, bounds
    rows = out.shape[:-1].numel()
    sizes = rows // (len(bounds) - 1), out.shape[-1], codes.shape[-1], scales.shape[-1]
    if form == "mxfp4":
        _NIBBLES(rows, tensors, *sizes, offset)
    else:
        _BYTES(rows, tensors, *sizes, block, offset, int(form == "fp8"))
