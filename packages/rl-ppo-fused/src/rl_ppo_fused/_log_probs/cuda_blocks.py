"""What several CUDA kernels share."""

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


# Values that change from call to call must not each get a compiled kernel of their own.
row_kernel = triton.jit(
    do_not_specialize=["tokens", "first_id"],
    do_not_specialize_on_alignment=["targets", "scales", "limits", "kept_offsets", "per_row"],
)


@triton.jit
def reads_whole_row(
    mask: tl.tensor, kept_ids: tl.tensor, kept_offsets: tl.tensor, row: tl.tensor,
    ENTROPY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    whole = tl.full([], ENTROPY or mask is None, tl.int1)
    if not ENTROPY and kept_offsets is not None:
        whole = tl.load(kept_ids + tl.load(kept_offsets + row)) < 0  # KeptIds.ALL
    return whole


@triton.jit
def _kept_from(ids: tl.tensor, low: tl.tensor, high: tl.tensor, first_id: tl.tensor) -> tl.tensor:
    """The first index in `[low, high)` of the ascending `ids` that has `first_id` or more."""
    while low < high:
        middle = (low + high) >> 1
        below = tl.load(ids + middle) < first_id
        low = tl.where(below, middle + 1, low)
        high = tl.where(below, high, middle)
    return low


@triton.jit
def kept_range(
    ids: tl.tensor, offsets: tl.tensor, row: tl.tensor, first_id: tl.tensor, columns: tl.tensor
) -> tuple:
    end = tl.load(offsets + row + 1)
    low = _kept_from(ids, tl.load(offsets + row), end, first_id)
    return low, _kept_from(ids, low, end, first_id + columns)
