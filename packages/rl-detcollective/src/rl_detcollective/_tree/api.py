"""The fixed tree, on one device."""

import functools
import importlib.util
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
SUMMABLE = (*FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# Each leaf is an argument of the kernel, and CUDA limits those.
_MOST_FUSED_LEAVES = 256
# Fewer float32 elements than this do not repay loading a compiled kernel.
_LEAST_COMPILED = 1 << 14


@functools.cache
def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def is_plain(x: Any) -> bool:
    """Whether it has memory of its own to point to, unlike a sparse tensor or a `DTensor`."""
    is_tensor = isinstance(x, Tensor) and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_tensor and x.layout is torch.strided


def require_summable(dtype: torch.dtype) -> None:
    if dtype not in SUMMABLE:
        raise TypeError(f"cannot sum {dtype}; the types are {', '.join(map(str, SUMMABLE))}")


def tree_sum(tensors: Iterable[Tensor], *, accumulate_float32: bool = False) -> Tensor:
    """Add neighbours pairwise, level by level, into a new tensor: `(v0 + v1) + (v2 + v3)`.

    An odd value out moves up a level unchanged. A tensor counts as the list of its slices along
    dimension 0. With `accumulate_float32`, half precision is rounded once, at the root. The result
    is differentiable.
    """
    leaves = list(tensors)
    if not leaves:
        raise ValueError("tree_sum needs at least one tensor")
    first = leaves[0]
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"expected tensors, not {type(leaf).__name__}")
        if (leaf.shape, leaf.dtype, leaf.device) != (first.shape, first.dtype, first.device):
            raise ValueError(
                f"cannot add {leaf.dtype}{list(leaf.shape)} on {leaf.device} "
                f"to {first.dtype}{list(first.shape)} on {first.device}"
            )
    require_summable(first.dtype)
    return _TreeSum.apply(accumulate_float32, *leaves)


class _TreeSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, accumulate_float32: bool, *leaves: Tensor) -> Tensor:
        ctx.count = len(leaves)
        out = torch.empty_like(leaves[0], memory_format=torch.contiguous_format)
        is_large = out.is_cpu and out.dtype == torch.float32 and out.numel() >= _LEAST_COMPILED
        # Not in `add_tree`: a collective's pieces fit the cache, and no rank need wait for numba.
        if is_large and all(is_plain(leaf) and leaf.is_contiguous() for leaf in leaves):
            from . import cpu

            cpu.add_tree(leaves, out)
        else:
            add_tree(leaves, out, accumulate_float32)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[grad] * ctx.count


def add_tree(leaves: Sequence[Tensor], out: Tensor, accumulate_float32: bool = False) -> None:
    """Write the tree's sum to `out`, which is contiguous and may be one of the leaves."""
    if out.numel() == 0:
        return
    fused = uses_triton(out.device) and len(leaves) <= _MOST_FUSED_LEAVES
    if fused and all(leaf.is_contiguous() for leaf in leaves):
        from . import cuda

        cuda.add_tree(leaves, out, accumulate_float32)
        return
    if len(leaves) == 1:
        out.copy_(leaves[0])
    else:
        # One addition of halves already works in float32 and rounds once.
        widen = accumulate_float32 and out.dtype in HALVES and len(leaves) > 2
        torch.add(*_branches(leaves, torch.float32 if widen else out.dtype), out=out)
    # Vector code, scalar tails and devices all make different NaNs. A sum finds them fastest.
    if out.dtype in FLOATS and (not out.is_cpu or math.isnan(out.sum())):
        out.masked_fill_(out.isnan(), torch.nan)


def _branches(leaves: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The sums under the root. Going depth first keeps few partial sums alive."""
    # Pairing level by level leaves the largest power of two that fits on the left.
    split = 1 << ((len(leaves) - 1).bit_length() - 1)
    return _subtree(leaves[:split], dtype), _subtree(leaves[split:], dtype)


def _subtree(leaves: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if len(leaves) == 1:
        return leaves[0] if leaves[0].dtype == dtype else leaves[0].to(dtype)
    left, right = _branches(leaves, dtype)
    return left.add_(right) if len(leaves) > 2 else left + right
