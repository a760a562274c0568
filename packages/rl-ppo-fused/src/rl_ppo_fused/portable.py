"""Differentiable functions whose bits are the same on any processor and at any place in a tensor.

torch's own follow the instruction set and its version. Use these in a loss or a block that must
repeat to the bit. `+`, `-`, `*`, `/`, `where` and `clamp` need no stand-in.

    loss = -portable.log_sigmoid(beta * margin)

They work in float64, and round to the argument's dtype. Under `torch.compile` or `torch.func`, for
a tensor subclass, and on a device other than a CPU or CUDA, they are torch's own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._common.devices import kernels_for
from ._portable import reference

__all__ = [
    "cos",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log_sigmoid",
    "sigmoid",
    "sin",
    "softmax",
    "sqrt",
    "sum",
    "tanh",
]


def exp(x: Tensor) -> Tensor:
    return _elementwise("exp", x)


def expm1(x: Tensor) -> Tensor:
    return _elementwise("expm1", x)


def log(x: Tensor) -> Tensor:
    return _elementwise("log", x)


def log1p(x: Tensor) -> Tensor:
    return _elementwise("log1p", x)


def sigmoid(x: Tensor) -> Tensor:
    return _elementwise("sigmoid", x)


def log_sigmoid(x: Tensor) -> Tensor:
    return _elementwise("log_sigmoid", x)


def tanh(x: Tensor) -> Tensor:
    return _elementwise("tanh", x)


def sqrt(x: Tensor) -> Tensor:
    """Correctly rounded, which torch's is not where it comes from MKL."""
    return _elementwise("sqrt", x)


def sin(x: Tensor) -> Tensor:
    """NaN from `|x| = 2**27` on."""
    return _elementwise("sin", x)


def cos(x: Tensor) -> Tensor:
    """NaN from `|x| = 2**27` on."""
    return _elementwise("cos", x)


def sum(x: Tensor) -> Tensor:
    """Over the last dimension, in float32 or wider. The upper half joins the lower, in turn."""
    width = x.shape[-1]
    total = x.to(torch.promote_types(x.dtype, torch.float32))
    total = torch.nn.functional.pad(total, (0, (1 << max(width - 1, 0).bit_length()) - width))
    while total.shape[-1] > 1:
        total = torch.add(*total.chunk(2, -1))
    return total[..., 0].to(x.dtype if x.is_floating_point() else total.dtype)


def softmax(x: Tensor) -> Tensor:
    """Over the last dimension."""
    return _Softmax.apply(x) if _has_kernels(x) else x.softmax(-1)


# From the result's gradient `g`, the argument `x` and the result `y`, to the argument's gradient.
_GRADIENTS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "exp": lambda g, x, y: g * y,
    "expm1": lambda g, x, y: g * (y + 1),
    "log": lambda g, x, y: g / x,
    "log1p": lambda g, x, y: g / (x + 1),
    "sigmoid": lambda g, x, y: g * y * sigmoid(-x),
    "log_sigmoid": lambda g, x, y: g * sigmoid(-x),
    "tanh": lambda g, x, y: g * (1 - y * y),
    "sqrt": lambda g, x, y: g / (2 * y),
    "sin": lambda g, x, y: g * cos(x),
    "cos": lambda g, x, y: -g * sin(x),
}


def _has_kernels(x: Tensor) -> bool:
    """Kernels need real memory, which a traced or a wrapped tensor lacks."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"expected a floating-point tensor, not {found}")
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return type(x) in (Tensor, torch.nn.Parameter)


def _elementwise(name: str, x: Tensor) -> Tensor:
    if not _has_kernels(x):
        return reference.evaluate(name, x)
    if x.requires_grad and torch.is_grad_enabled():
        return _Elementwise.apply(name, x)
    return kernels_for("_portable", x.device).evaluate(name, x)


class _Elementwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor) -> Tensor:
        y = _elementwise(name, x.detach())
        ctx.gradient = _GRADIENTS[name]
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.gradient(grad, *ctx.saved_tensors)


class _Softmax(torch.autograd.Function):
    """Autograd would undo the division's broadcast with torch's own sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        weights = exp(x.double() - x.amax(-1, keepdim=True))
        y = (weights / sum(weights)[..., None]).to(x.dtype)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (y,) = ctx.saved_tensors
        return y * (grad - sum(grad * y)[..., None])
