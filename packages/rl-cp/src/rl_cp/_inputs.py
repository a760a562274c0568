"""Turn the lists and tensors that callers hold into checked tensors."""

import operator
from array import array
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

Integers: TypeAlias = Sequence[int] | Tensor
Ragged: TypeAlias = Tensor | Sequence[Any]
"""Either one tensor, concatenated over samples, or a list with one tensor or list per sample."""


def integer(name: str, value: Any, minimum: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def integers(name: str, values: Integers) -> Tensor:
    """A one-dimensional int64 tensor on the CPU."""
    if isinstance(values, Tensor):
        if values.dim() != 1 or (values.is_floating_point() and len(values)):
            raise TypeError(
                f"{name} must be a row of integers, not {values.dtype} {list(values.shape)}"
            )
        return values.to("cpu", torch.int64, copy=True)
    try:
        # Several times quicker than torch.tensor, and it refuses 2.5 rather than truncating it.
        packed = array("q", values)
    except (TypeError, OverflowError) as error:
        raise TypeError(f"{name} must be a list of 64-bit integers: {error}") from None
    if not packed:
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    return torch.frombuffer(packed, dtype=torch.int64)


def concatenated(name: str, values: Ragged, lengths: Tensor, unit: str) -> Tensor:
    """`values` as one tensor, after checking that sample `i` has `lengths[i]` entries."""
    if isinstance(values, Tensor):
        expected = int(lengths.sum())
        if values.shape[:1] != (expected,):
            raise ValueError(
                f"{name} has shape {list(values.shape)}, but the samples have {expected} {unit}"
            )
        return values
    if len(values) != len(lengths):
        raise ValueError(f"{name} has {len(values)} entries for {len(lengths)} samples")
    rows: list[Tensor] = []
    empty = torch.zeros(0)
    for sample, (entry, length) in enumerate(zip(values, lengths.tolist(), strict=True)):
        try:
            row = entry if isinstance(entry, Tensor) else torch.as_tensor(entry)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"sample {sample}: {name} must hold numbers: {error}") from None
        if not length and row.shape == (0,):
            empty = row  # `[]` has no dtype or trailing shape of its own to impose on the rest
            continue
        expected_shape = (length, *(rows[0] if rows else row).shape[1:])
        if row.shape != expected_shape:
            raise ValueError(
                f"sample {sample}: {name} has shape {list(row.shape)}, "
                f"but the sample has {length} {unit}, so it should be {list(expected_shape)}"
            )
        rows.append(row)
    return torch.cat(rows) if rows else empty


def mask_problem(values: Tensor, mask: Tensor | None) -> str | None:
    if mask is None or mask.shape == values.shape:
        return None
    return f"values has shape {list(values.shape)}, but mask has {list(mask.shape)}"


def is_placeholder(values: Tensor) -> bool:
    """Whether `values` is the plain `torch.empty(0)` that a rank with no tokens may pass."""
    return values.shape == (0,) and values.is_cpu
