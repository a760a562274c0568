"""Checking and reading the arguments that `attention` and `cached_attention` share."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from ._plan import UNBOUNDED

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def check_heads(heads: int, groups: int) -> None:
    if not heads or not groups or heads % groups:
        raise ValueError(f"{heads} query heads do not divide into {groups} key-value heads")


def check_tensors(q: Tensor, k: Tensor, v: Tensor, tokens: int, expected: str) -> None:
    """Check shapes, dtypes and devices. `expected` begins the message for a wrong token count."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.dim() != 3 or not x.shape[2]:
            raise ValueError(f"{name} must be [tokens, heads, head_dim], not {list(x.shape)}")
        if x.shape[0] != tokens:
            raise ValueError(f"{expected} {tokens} and {name} has {len(x)} tokens")
    if k.shape[1] != v.shape[1] or k.shape[2] != q.shape[2]:
        raise ValueError(
            "k must have the heads of v and the head_dim of q, but the shapes are "
            f"q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}"
        )
    check_heads(q.shape[1], k.shape[1])
    if q.dtype not in DTYPES or not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            "q, k and v must share one of float32, bfloat16, float16 and float64, but they are "
            f"{q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v are on different devices: {q.device}, {k.device}, {v.device}")


def check_sinks(sinks: Tensor | None, q: Tensor) -> None:
    if sinks is None:
        return
    if not isinstance(sinks, Tensor) or sinks.dtype not in DTYPES:
        raise TypeError(f"sinks must be a tensor of floats, not {getattr(sinks, 'dtype', sinks)!r}")
    if sinks.shape not in (q.shape[1:2], q.shape[:2]) or sinks.device != q.device:
        raise ValueError(
            f"sinks must be [heads] or [tokens, heads] on q's device, but q is {list(q.shape)} on "
            f"{q.device} and they are {list(sinks.shape)} on {sinks.device}"
        )


def sinks_by_row(sinks: Tensor | None, q: Tensor) -> Tensor | None:
    """As the kernels take them: `[tokens, heads, 1]`, in a dtype that they widen as they do q's."""
    if sinks is None:
        return None
    # A gradient is summed over the tokens, for which half precision would not do.
    if sinks.dtype != q.dtype or (sinks.requires_grad and torch.is_grad_enabled()):
        sinks = sinks.to(torch.promote_types(q.dtype, torch.float32))
    return sinks.expand(q.shape[:2])[..., None]


def check_options(window: int | None, scale: float | None, exact_chunk: int | None) -> None:
    for name, count in (("window", window), ("exact_chunk", exact_chunk)):
        if count is not None:
            check_count(name, count)
    if scale is not None and not isinstance(scale, Real):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")


def reach_of(window: int | None) -> int:
    """How many positions away a token sees."""
    return UNBOUNDED if window is None else min(int(window) - 1, UNBOUNDED)


def positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """`q` and a positive scale with the same scores.

    Kernels scale after masking, so any other factor would turn -inf into NaN or +inf.
    """
    factor = 1 / math.sqrt(q.shape[2]) if scale is None else float(scale)
    return (q, factor) if factor > 0 else (q * factor, 1.0)
