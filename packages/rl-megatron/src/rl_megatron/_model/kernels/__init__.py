"""The layers' row-wise operations and the optimizer's, each as one kernel: numba or Triton.

A row's bits depend on that row alone, and an element of Adam's on that element alone. Tensors are
float32 or bfloat16; the arithmetic is float32. Nothing here is seen by autograd.
"""

import functools
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

# Elements in one of `squares`' sums: that many squares below 2**50 fit an int64.
SQUARES_BLOCK = 4096


class AdamStep(NamedTuple):
    """The numbers of one AdamW step, in the form in which the kernels use them."""

    grad_scale: float
    beta1: float
    gain1: float  # 1 - beta1
    beta2: float
    gain2: float
    rate: float  # the learning rate, with the mean's bias correction
    unbias: float  # the correction of the square's root
    eps: float
    keep: float  # what weight decay leaves


@functools.cache
def _kernels(device: torch.device) -> ModuleType:
    if device.type == "cuda":
        from rl_megatron._model.kernels import cuda

        return cuda
    from rl_megatron._model.kernels import cpu

    return cpu


def normalize(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension, rounded where `transformers` rounds it."""
    x = x.contiguous()
    out, width = torch.empty_like(x), x.shape[-1]
    _kernels(x.device).run("normalize", x.numel() // width, (x, gain, out), width, eps)
    return out


def normalize_backward(grad: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and each row's float32 term of the gain's, as `[rows, width]`."""
    x, width = x.contiguous(), x.shape[-1]
    grad_x, terms = torch.empty_like(x), x.new_empty(x.numel() // width, width, dtype=torch.float32)
    tensors = x, gain, grad.contiguous(), grad_x, terms
    _kernels(x.device).run("normalize_backward", len(terms), tensors, width, eps)
    return grad_x, terms


def swiglu(x: Tensor) -> Tensor:
    """`silu(gate) * up`, from rows of the gate followed by the up projection."""
    rows, width = x.shape
    out = x.new_empty(rows, width // 2)
    _kernels(x.device).run("swiglu", rows, (x.contiguous(), out), width // 2)
    return out


def swiglu_backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and `swiglu(x)` again."""
    x, grad = x.contiguous(), grad.contiguous()
    grad_x, out = torch.empty_like(x), torch.empty_like(grad)
    _kernels(x.device).run("swiglu_backward", len(x), (x, grad, grad_x, out), grad.shape[1])
    return grad_x, out


def rotate(x: Tensor, angles: Tensor, direction: float = 1.0) -> Tensor:
    """Rotary embedding of `[tokens, heads, head_dim]`; a direction of -1 turns back.

    `angles` is float32 `[tokens, head_dim]`: the cosines, then the sines.
    """
    x = x.contiguous()
    (tokens, heads, width), out = x.shape, torch.empty_like(x)
    _kernels(x.device).run("rotate", tokens, (x, angles, out), width // 2, heads, direction)
    return out


def adam(master: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamStep) -> None:
    """Updates flat float32 tensors in place."""
    _kernels(master.device).run("adam", len(master), (master, grad, mean, square), *step)


def squares(x: Tensor, exponent: int) -> Tensor:
    """Sums of `round((x * 2**exponent) ** 2)` over blocks of flat float32 `x`, as int64."""
    out = x.new_empty(-(-len(x) // SQUARES_BLOCK), dtype=torch.int64)
    _kernels(x.device).run("squares", len(out), (x, out), len(x), exponent)
    return out
