"""The norm, and the blocks that put others together into a layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops


class RMSNorm(Block):
    """Normalises the last dimension, and scales it by `offset` plus the stored gain."""

    returns_new_tensor = True

    def __init__(self, name: str, width: int, eps: float, *, offset: float = 0.0) -> None:
        self.gain = WeightSpec(name, (width,))
        self.eps = eps
        self.offset = offset

    def forward(self, x: Tensor, ops: Ops, copies: int = 1) -> Tensor:
        return ops.rms_norm(self.gain, x, self.eps, self.offset, copies)

    def activations(self, tp: int) -> int:
        return self.gain.shape[0]


class Sequential(Block):
    """Runs its blocks one after the other."""

    def __init__(self, *blocks: Block) -> None:
        self.blocks = blocks

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        for block in self.blocks:
            x = block.forward(x, ops)
        return x


class Residual(Block):
    """Runs its blocks, such as a norm and an MLP, and adds `scale` times that to the input."""

    def __init__(self, *blocks: Block, scale: float = 1.0) -> None:
        self.blocks = blocks
        self.scale = scale
        # Not inherited: a subclass might return its input, or a tensor that its backward needs.
        self._in_place = vars(type(blocks[-1])).get("returns_new_tensor", False)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        out = x
        for block in self.blocks:
            out = block.forward(out, ops)
        if self.scale != 1:
            out = out * self.scale
        # In place leaves no gap on the heap, but autograd forbids it on a function's view.
        is_view = out._base is not None  # noqa: SLF001 (torch's)
        return out.add_(x) if self._in_place and not is_view else out + x
