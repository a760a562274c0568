"""Argument checks that several modules share."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

LOGIT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ID_DTYPES = (torch.int64, torch.int32)


def check_tensor(
    name: str,
    value: object,
    shape: tuple[int | str, ...],
    dtypes: Collection[torch.dtype] | None = None,
    device: torch.device | None = None,
) -> None:
    """A string in `shape` names a dimension of any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.ndim != len(shape) or not all(
        isinstance(wanted, str) or wanted == size
        for wanted, size in zip(shape, value.shape, strict=True)
    ):
        wanted_shape = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted_shape}], not {list(value.shape)}")
    if dtypes is not None and value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other inputs are on {device}")


def widened(**tensors: Tensor) -> list[Tensor]:
    """The tensors in float32 or wider, if they agree in shape and device.

    Nothing is broadcast: `[tokens, 1]` against `[tokens]` would give a square of losses.
    """
    first = next(iter(tensors.values()))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        check_tensor(name, tensor, tuple(first.shape), device=first.device)
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors.values()]


def check_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    if not low <= value <= high:
        wanted = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {wanted}, not {value}")


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
