"""Samples of token ids as one array, and their order in a prefix tree."""

from array import array
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np


def joined_tokens(samples: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Every sample's ids end to end, and each sample's length."""
    rows = [_token_ids(index, sample) for index, sample in enumerate(samples)]
    tokens = np.concatenate(rows) if rows else np.zeros(0, np.int64)
    return _whole("samples", tokens), np.fromiter(map(len, rows), np.int64, len(rows))


def joined_keys(keys: Iterable[Any], lengths: np.ndarray) -> np.ndarray:
    """Every sample's keys end to end, one row a token."""
    rows = [_whole(f"keys[{index}]", np.asarray(key)) for index, key in enumerate(keys)]
    if len(rows) != len(lengths):
        raise ValueError(f"keys has {len(rows)} entries for {len(lengths)} samples")
    for index, (row, length) in enumerate(zip(rows, lengths.tolist(), strict=True)):
        if row.shape != (wanted := (length, *rows[0].shape[1:])):
            raise ValueError(
                f"keys[{index}] has shape {list(row.shape)}, not {list(wanted)}: "
                "every token needs a key, and all keys the same shape"
            )
    return _whole("keys", np.concatenate(rows)) if rows else np.zeros(0, np.int64)


def depth_first(
    columns: list[np.ndarray], lengths: np.ndarray, min_shared: int
) -> tuple[np.ndarray, np.ndarray]:
    """The samples in dictionary order, and the tokens that each shares with the one before it.

    A token is its row in every column. Equal samples stay in input order.
    """
    if not len(lengths):
        return lengths, lengths
    # Big-endian bytes sort as their numbers do, whatever the integers' width.
    parts = [
        column.astype(f">u{column.itemsize}").reshape(len(column), -1).view(np.uint8)
        for column in columns
    ]
    table = parts[0] if len(parts) == 1 else np.hstack(parts)
    width, flat = table.shape[1], table.ravel().data
    edges = [0, *(lengths.cumsum() * width).tolist()]
    words = [flat[start:end].tobytes() for start, end in pairwise(edges)]
    order = sorted(range(len(words)), key=words.__getitem__)
    shared, least = [0], min_shared * width
    for first, second in pairwise(map(words.__getitem__, order)):
        glued = len(first) >= least and first[:least] == second[:least]
        shared.append(_common_bytes(first, second) // width if glued else 0)
    return np.array(order, np.int64), np.array(shared, np.int64)


def _common_bytes(first: bytes, second: bytes) -> int:
    """The length of the common prefix, where `first` sorts before `second`."""
    if second.startswith(first):
        return len(first)
    count = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, count) != np.frombuffer(second, np.uint8, count)
    return int(differs.argmax())


def _token_ids(index: int, sample: Any) -> np.ndarray:
    try:
        # From a list, array() is faster than NumPy, and refuses what is not a whole number.
        ids = np.asarray(array("I", sample) if isinstance(sample, list | tuple) else sample)
    except (TypeError, OverflowError) as error:
        raise TypeError(f"samples[{index}] must be token ids on the CPU: {error}") from None
    if ids.ndim != 1 or not len(ids):
        raise ValueError(
            f"samples[{index}] must be a list or array of one or more token ids, "
            f"got {type(sample).__name__} of shape {list(ids.shape)}"
        )
    return _whole(f"samples[{index}]", ids)


def _whole(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers of one kind, got {values.dtype}")
    return values
