"""What the CUDA kernels for scoring and for drawing share."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl

_FLOOR = tl.constexpr(-200.0)  # exp gives 0 here, and 0 * _FLOOR is not NaN as 0 * -inf is


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@triton.jit
def read_logits(pointers: tl.tensor, inside: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Logits in float32 after any soft cap, and -inf where not `inside`."""
    x = tl.load(pointers, inside, float("-inf")).to(tl.float32)
    if cap is not None:
        z = x / cap
        s = z * z
        # Near 0 the quotient below would lose digits, so there tanh is its series.
        series = 2 / 15 + s * (-17 / 315 + s * (62 / 2835 + s * (-1382 / 155925)))
        e = tl.exp(-2 * tl.abs(z))
        far = tl.where(z < 0, -cap, cap) * ((1 - e) / (1 + e))
        x = tl.where(s < 0.125, x + x * s * (-1 / 3 + s * series), far)
        x = tl.where(inside, x, float("-inf"))
    return x


@triton.jit
def shifted(x: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    d = (x - top) * scale
    return tl.where(d < _FLOOR, _FLOOR, d)  # unlike maximum, this keeps NaN
