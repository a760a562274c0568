"""What several CUDA kernels share. Each step has the bits of its namesake on a CPU."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl

from .._runtime import triton_math
from .._runtime.triton_math import CUTOFF


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@triton.jit
def read_logits(pointers: tl.tensor, inside: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Logits in float32 after any soft cap, and -inf where not `inside`."""
    x = tl.load(pointers, inside, float("-inf")).to(tl.float32)
    if cap is not None:
        exponent = tl.abs(x) * tl.div_rn(-2.0, cap)
        m = triton_math.expm1(tl.where(exponent < -40.0, -40.0, exponent))
        size = tl.abs(tl.div_rn(m, m + 2) * cap)
        x = tl.where(inside, tl.where(x < 0, size * -1.0, size), float("-inf"))
    return x


@triton.jit
def shifted(x: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`exp` gives 0 at the floor that this keeps to, and 0 times it is not NaN as 0 * -inf is."""
    return triton_math.clamp((x - top) * scale, CUTOFF)


@triton.jit
def exp(d: tl.tensor) -> tl.tensor:
    return triton_math.exp(d, CUTOFF)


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
