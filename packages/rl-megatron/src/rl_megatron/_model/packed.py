"""Frozen matrices that stay quantised in memory, and are unpacked just before each product.

An element unpacks to its code's value times its block's scale, rounded once. So every layout, the
sampler and the trainer all multiply by the same numbers, with the same kernels.
"""

import functools
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_detcollective._matmul.deferred import Deferred
from rl_megatron._families.quantized import BLOCKS, Format

# Half way between the sizes that four bits can have: 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
_FP4_EDGES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_MOST_AT_ONCE = 1 << 22  # elements, since quantising takes several float32 copies


@dataclass
class PackedMatrix:
    """`[rows, columns]`, or one such for each expert. Each run of `block` columns has a scale.

    Attributes:
        codes: A byte for each element, or with "mxfp4" for each two, the lower half first.
        scales: For each row and block: float32, or with "mxfp4" a byte that is an exponent.
        offset: The columns to skip. TP may cut inside a block, and then a rank keeps all of it.
    """

    format: Format
    codes: Tensor
    scales: Tensor
    block: int
    offset: int = 0

    @classmethod
    def quantize(cls, values: Tensor, form: Format, offset: int) -> Self:
        """To the nearest code, with scales that clip nothing. IEEE 754 fixes each step's bits."""
        if values.numel() > _MOST_AT_ONCE and len(values) > 1:
            halves = [cls.quantize(half, form, offset) for half in values.chunk(2)]
            codes, scales = (
                torch.cat([vars(x)[name] for x in halves]) for name in ("codes", "scales")
            )
            return replace(halves[0], codes=codes, scales=scales)
        block, width = BLOCKS[form], values.shape[-1]
        values = values.float().contiguous()  # a transposed one would make `bucketize` warn
        blocks = F.pad(values, (0, -width % block)).unflatten(-1, (-1, block))
        largest = blocks.abs().amax(-1, keepdim=True)
        if form == "int8":
            scales = (largest / 127).clamp_(min=torch.finfo(torch.float32).tiny)
            codes = (blocks / scales).round_().to(torch.int8).view(torch.uint8)
            return cls(form, codes.flatten(-2)[..., :width], scales[..., 0], block, offset)
        # The least power of two that is at least a sixth of the largest.
        exponents = ((largest / 6).view(torch.int32) + (1 << 23) - 1 >> 23).clamp_(1, 254)
        sizes = blocks.abs() / (exponents << 23).view(torch.float32)
        codes = torch.bucketize(sizes, torch.tensor(_FP4_EDGES), out_int32=True) + 8 * (blocks < 0)
        pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        return cls(form, pairs.flatten(-2), exponents[..., 0].to(torch.uint8), block, offset)

    def rows(self, which: slice | Tensor) -> Self:
        return replace(self, codes=self.codes[which], scales=self.scales[which])

    def columns(self, which: slice) -> Self:
        """Of a format with a byte for each element, from the start of a block."""
        scales = self.scales[:, which.start // self.block : -(-which.stop // self.block)]
        return replace(self, codes=self.codes[:, which].contiguous(), scales=scales.contiguous())

    def deferred(self, room: Tensor) -> Deferred:
        """Its transpose, for a CPU's product of a few rows, which unpacks it piece by piece."""
        from rl_megatron._model.kernels.unpack_cpu import deferred

        room = room.detach()
        return deferred(self.format, room, self.codes, self.scales, self.block, self.offset)

    def unpack(self, out: Tensor, bounds: Tensor | None = None) -> Tensor:
        """Fill `out`, and return it. With their rows' `bounds`, idle experts are left out."""
        if out.is_cuda:
            from rl_megatron._model.kernels.unpack_cuda import unpack
        else:
            from rl_megatron._model.kernels.unpack_cpu import unpack
        bounds = _all_rows(out.device) if bounds is None else bounds.contiguous()
        unpack(self.format, out.detach(), self.codes, self.scales, bounds, self.block, self.offset)
        return out


@functools.cache
def _all_rows(device: torch.device) -> Tensor:
    """The bounds of one expert that has a token."""
    with torch.inference_mode(False):
        return torch.arange(2, device=device)
