"""The tree of one piece on CUDA, in a single pass."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _round(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A float32 rounded to a half-precision type, and kept as float32."""
    if KIND == "float16":
        x = x.to(tl.float16).to(tl.float32)
    elif KIND == "bfloat16":
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def _subtree(
    leaves: tl.tuple, offsets: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr, SPAN: tl.constexpr,
    KIND: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if SPAN == 1:
        total = tl.load(leaves[FIRST] + offsets, mask)
        if KIND == "float16":
            total = total.to(tl.float32)
        elif KIND == "bfloat16":
            total = (total.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        total = _subtree(leaves, offsets, mask, FIRST, SPAN // 2, KIND, WIDE)
        if len(leaves) > FIRST + SPAN // 2:
            total += _subtree(leaves, offsets, mask, FIRST + SPAN // 2, SPAN // 2, KIND, WIDE)
            # Each addition rounds to the input's dtype, as it does on a CPU.
            if not WIDE:
                total = _round(total, KIND)
    return total


@triton.jit
def tree_kernel(
    leaves: tl.tuple, out: tl.tensor, size: tl.tensor, SPAN: tl.constexpr, KIND: tl.constexpr,
    WIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    total = _round(_subtree(leaves, offsets, mask, 0, SPAN, KIND, WIDE), KIND)
    # Floats are stored as bits, so that every NaN is the one that the CPU writes.
    if KIND == "bfloat16":
        total = tl.where(total == total, total.to(tl.int32, bitcast=True) >> 16, 0x7FC0)
    elif KIND == "float16":
        total = tl.where(total == total, total.to(tl.float16).to(tl.int16, bitcast=True), 0x7E00)
    elif KIND == "float32":
        total = tl.where(total == total, total.to(tl.int32, bitcast=True), 0x7FC0 << 16)
    elif KIND == "float64":
        total = tl.where(total == total, total.to(tl.int64, bitcast=True), 0x7FF8 << 48)
    tl.store(out + offsets, total, mask)


def add_tree(leaves: Sequence[Tensor], out: Tensor, accumulate_float32: bool) -> None:
    """As `api.add_tree`, for contiguous tensors."""
    kind = str(out.dtype).removeprefix("torch.")
    if out.dtype == torch.bfloat16:  # as bits, which Triton's interpreter also handles correctly
        leaves = [leaf.view(torch.int16) for leaf in leaves]
    if out.is_floating_point():
        out = out.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[out.itemsize])
    span = triton.next_power_of_2(len(leaves))
    with torch.cuda.device_of(out):
        tree_kernel[(triton.cdiv(out.numel(), _BLOCK),)](
            tuple(leaves), out, out.numel(), span, kind, accumulate_float32, _BLOCK
        )
