"""Argument checks whose errors name the argument."""

import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any

MAX_LENGTH = 2**31 - 1
MAX_MICRO_BATCHES = 2**20


def whole_number(name: str, value: Any, *, least: int = 1, most: int | None = None) -> int:
    """Return `value` as a plain int, from any integer type but bool."""
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, got {number}")
    return number


def as_list(name: str, values: Any) -> list[Any]:
    """Return a sequence, array or tensor as a list."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence, got {type(values).__name__}")
    return list(values)


def sample_lengths(name: str, values: Any) -> list[int]:
    """Return the token counts in `values` as plain ints."""
    return [
        value
        if type(value) is int and 0 < value <= MAX_LENGTH
        else whole_number(f"{name}[{index}]", value, most=MAX_LENGTH)
        for index, value in enumerate(as_list(name, values))
    ]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
