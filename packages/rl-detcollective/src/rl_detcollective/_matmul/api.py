"""`matmul`, its checks and its gradient."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._tree.api import is_plain, uses_triton
from .deferred import Deferred, opened

_OPERANDS = (torch.float32, torch.bfloat16)


def matmul(
    a: Tensor,
    b: Tensor | Deferred,
    *,
    leaves: int = 1,
    parts: int = 1,
    out: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    paired: bool = False,
) -> Tensor:
    """A batch-invariant `a @ b`, with float32 sums.

    An output's bits depend on its row of `a` and its column of `b` alone: not on the other rows
    and columns, the strides or the number of threads.

    Args:
        a: `[M, K]`, float32 or bfloat16, with any strides.
        b: `[K, N]`, likewise. Pass a linear layer's weight as `weight.T`.
        leaves: K is cut into this many equal leaves, whose products are added as `tree_sum` adds
            them. Ranks that share out the leaves and all-reduce then get the same bits.
        parts: K is this many equal parts end to end, such as a gate and an up projection. Each
            part is cut into `leaves`, and a leaf runs through its share of one after the other.
        out: An `[M, N]` tensor of `dtype` for the result, which is then not differentiable.
        dtype: Of the result. The sums are float32 anyway, and are rounded once at the end.
        paired: Lets a CPU with AVX-512's bfloat16 instruction use it, if both operands are
            bfloat16. The product stays batch-invariant, but other processors have other bits.
    """
    b, deferred = opened(b)
    rows, inner, columns = check_operands(a, b)
    if type(leaves) is not int or type(parts) is not int or leaves < 1 or parts < 1:
        raise ValueError(f"leaves and parts must be positive integers, not {leaves!r}, {parts!r}")
    if inner % (leaves * parts):
        raise ValueError(f"K = {inner} does not divide into {parts} part(s) of {leaves} leaves")
    check_dtype(dtype)
    if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled() and out is None:
        if deferred:
            raise ValueError("a product with a deferred operand is not differentiable")
        return _Matmul.apply(a, b, leaves, parts, dtype, paired)
    if out is None:
        result = a.new_empty(rows, columns, dtype=dtype)
    else:
        _check_out(out, a, (rows, columns), dtype)
        # The kernels write whole rows while they still read the operands.
        is_usable = out.stride(1) == 1 and out.stride(0) >= columns
        is_usable = is_usable and not (_overlap(out, a) or _overlap(out, b))
        result = out if is_usable else out.new_empty(out.shape, dtype=torch.float32)
    if inner == 0:
        result.detach().zero_()
    elif rows and columns:
        kernels(a.device).multiply(a, b, result, leaves, parts, *options(a, paired, deferred))
    if out is None:
        return result
    if result is not out:
        out.detach().copy_(result)
    return out


def options(a: Tensor, paired: bool, *others: Any) -> tuple[Any, ...]:
    """The last arguments of a device's kernel. On CUDA bfloat16 always takes the tensor cores."""
    return (paired, *others) if a.is_cpu else ()


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in _OPERANDS:
        raise TypeError(f"dtype must be float32 or bfloat16, not {dtype}")


def check_operands(a: Tensor, b: Tensor) -> tuple[int, int, int]:
    """Check that `a @ b` can be computed, and return M, K and N."""
    for x in (a, b):
        if not is_plain(x):
            raise TypeError(f"the operands must be plain dense tensors, not {type(x).__name__}")
        if x.dtype not in _OPERANDS:
            raise TypeError(f"the operands must be float32 or bfloat16, not {x.dtype}")
    left, right = a.shape, b.shape
    if len(left) != 2 or len(right) != 2 or left[1] != right[0]:
        raise ValueError(f"cannot multiply {list(left)} by {list(right)}: need [M, K] and [K, N]")
    if a.device != b.device:
        raise ValueError(f"the operands are on {a.device} and {b.device}")
    return left[0], left[1], right[1]


@functools.cache
def kernels(device: torch.device) -> ModuleType:
    """The device's kernels, imported at first use since numba and Triton are slow to import."""
    if device.type == "cpu":
        from . import cpu

        return cpu
    if uses_triton(device):
        from . import cuda

        return cuda
    raise ValueError(f"a product in a fixed order needs a CPU, or CUDA with Triton, not {device}")


def _check_out(out: Tensor, a: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> None:
    if not is_plain(out) or out.dtype != dtype:
        name = str(dtype).removeprefix("torch.")
        raise TypeError(f"out must be a {name} tensor, not {getattr(out, 'dtype', type(out))}")
    if out.shape != shape or out.device != a.device:
        raise ValueError(
            f"out must be {list(shape)} on {a.device}, not {list(out.shape)} on {out.device}"
        )


def _overlap(x: Tensor, y: Tensor) -> bool:
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, leaves: int, parts: int, dtype: Any, paired: bool
    ) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.paired = paired
        return matmul(a, b, leaves=leaves, parts=parts, dtype=dtype, paired=paired)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        grad_a = matmul(grad, b.T, dtype=a.dtype, paired=ctx.paired) if wanted[0] else None
        grad_b = matmul(a.T, grad, dtype=b.dtype, paired=ctx.paired) if wanted[1] else None
        return grad_a, grad_b, None, None, None, None
