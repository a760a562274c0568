"""The layers' row-wise operations and the optimizer's, each as one kernel: numba or Triton.

They are batch-invariant: a row's bits depend on that row alone, and an element of Adam's on that
element alone. Tensors are float32 or bfloat16; the arithmetic is float32. Autograd sees none of it.
"""

import functools
import math
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

# Elements in one sum of `squares` or `hashes`. That many squares below 2**50 fit an int64.
SUM_BLOCK = 4096
HASH_FACTOR = 0x2545F491  # odd
# Both SiLU and GELU's tanh form are `x * sigmoid(x * (slope + bend * x**2))`.
_CURVES = {"silu": (1.0, 0.0), "gelu": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}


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


def normalize(x: Tensor, gain: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
    """RMSNorm over the last dimension, rounded where `transformers` rounds it."""
    x = x.contiguous()
    out = torch.empty_like(x) if out is None else out
    width = x.shape[-1]
    _kernels(x.device).run("normalize", x.numel() // width, (x, gain, out), width, eps)
    return out


def normalize_backward(grad: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and each row's float32 term of the gain's, as `[rows, width]`."""
    x = x.contiguous()
    width = x.shape[-1]
    grad_x = torch.empty_like(x)
    terms = x.new_empty(x.numel() // width, width, dtype=torch.float32)
    tensors = x, gain, grad.contiguous(), grad_x, terms
    _kernels(x.device).run("normalize_backward", len(terms), tensors, width, eps)
    return grad_x, terms


def gate(x: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, from rows of the gate followed by the up projection."""
    rows, width = x.shape
    out = x.new_empty(rows, width // 2)
    _kernels(x.device).run("gate", rows, (x.contiguous(), out), width // 2, *_CURVES[activation])
    return out


def gate_backward(grad: Tensor, x: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and `gate(x)` again."""
    x = x.contiguous()
    grad = grad.contiguous()
    grad_x = torch.empty_like(x)
    out = torch.empty_like(grad)
    numbers = grad.shape[1], *_CURVES[activation]
    _kernels(x.device).run("gate_backward", len(x), (x, grad, grad_x, out), *numbers)
    return grad_x, out


def combine(rows: Tensor, weights: Tensor, places: Tensor) -> Tensor:
    """Each token's sum of `weights[token, j] * rows[places[token, j]]`, in the order of j."""
    tokens, count = places.shape
    width = rows.shape[1]
    out = rows.new_empty(tokens, width)
    tensors = rows.contiguous(), weights.contiguous(), places, out
    _kernels(rows.device).run("combine", tokens, tensors, width, count)
    return out


def combine_backward(
    grad: Tensor, rows: Tensor, weights: Tensor, places: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `rows` and `weights`. Every row has one place."""
    rows = rows.contiguous()
    weights = weights.contiguous()
    grads = torch.empty_like(rows), torch.empty_like(weights)
    tensors = rows, weights, places, grad.contiguous()
    numbers = rows.shape[1], places.shape[1]
    _kernels(rows.device).run("combine_backward", len(places), (*tensors, *grads), *numbers)
    return grads


def rotate(x: Tensor, angles: Tensor, direction: float = 1.0) -> Tensor:
    """Rotary embedding of `[tokens, heads, head_dim]`; a direction of -1 turns back.

    `angles` is float32 `[tokens, head_dim]`: the cosines, then the sines.
    """
    x = x.contiguous()
    tokens, heads, width = x.shape
    out = torch.empty_like(x)
    _kernels(x.device).run("rotate", tokens, (x, angles, out), width // 2, heads, direction)
    return out


def adam(master: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamStep) -> None:
    """Updates flat float32 tensors in place."""
    _kernels(master.device).run("adam", len(master), (master, grad, mean, square), *step)


def squares(x: Tensor, exponent: int) -> Tensor:
    """Sums of `round((x * 2**exponent) ** 2)` over blocks of flat float32 `x`, as int64."""
    out = x.new_empty(-(-len(x) // SUM_BLOCK), dtype=torch.int64)
    _kernels(x.device).run("squares", len(out), (x, out), len(x), exponent)
    return out


def hashes(x: Tensor) -> Tensor:
    """Sums of a hash of each element's bits over blocks of flat float32 `x`, as int64 that wrap."""
    out = x.new_empty(-(-len(x) // SUM_BLOCK), dtype=torch.int64)
    _kernels(x.device).run("hashes", len(out), (x, out), len(x))
    return out
