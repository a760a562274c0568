"""Samples as byte strings, which Python sorts into the order of their prefix trees.

Numbers are stored big-endian, so that the bytes sort as the numbers do.
"""

import struct
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

TOKEN = np.dtype(">u4")
_FIRST_OPENING = 1024  # tokens


def checked_ids(index: int, sample: Any) -> np.ndarray:
    """A sample's ids, which are a copy unless they are read-only."""
    wanted = f"samples[{index}] must be a list or array of one or more token ids"
    try:
        if isinstance(sample, list | tuple) and sample:
            # Faster than NumPy, and it refuses what is not a whole number.
            return np.frombuffer(struct.pack(f">{len(sample)}I", *sample), TOKEN)
        ids = np.asarray(sample)
    except (TypeError, struct.error) as error:
        raise TypeError(f"{wanted}: {error}") from None
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
        raise ValueError(f"{wanted}, got {ids.dtype} of shape {list(ids.shape)}")
    if int(np.bitwise_or.reduce(ids)) >> 32:
        raise ValueError(f"{wanted}, each from 0 to 2**32 - 1")
    return ids.astype(TOKEN) if ids.flags.writeable else ids


def openings(samples: list[np.ndarray]) -> list[bytes]:
    """Each sample as `TOKEN`s, cut somewhere after it has parted from all the others."""
    words = [b""] * len(samples)
    count = _FIRST_OPENING
    unsettled = list(range(len(samples)))
    # Most samples part early, so converting them whole would copy far more than the sort reads.
    while unsettled:
        for at in unsettled:
            words[at] = samples[at][:count].astype(TOKEN, copy=False).tobytes()
        longer = [at for at in unsettled if len(samples[at]) >= count]
        equals = Counter(words[at] for at in longer)
        unsettled = [at for at in longer if equals[words[at]] > 1]
        count = 4 * count
    return words


def with_keys(samples: list[np.ndarray], keys: Iterable[Any]) -> tuple[list[bytes], int]:
    """The samples with each token followed by its key, and the bytes that such a pair takes.

    A sample is cut after its first token that no other shares, as the rest decides nothing.
    """
    arrays = list(map(np.asarray, keys))
    if len(arrays) != len(samples):
        raise ValueError(f"keys has {len(arrays)} entries for {len(samples)} samples")
    widest = max((key.itemsize for key in arrays), default=1)
    keyed = []
    order, shared = depth_first(openings(samples), TOKEN.itemsize, 1)
    reach = np.empty_like(order)
    width = TOKEN.itemsize
    reach[order] = 1 + np.maximum(shared, np.roll(shared, -1))
    for index, (sample, key) in enumerate(zip(samples, arrays, strict=True)):
        if key.shape != (wanted := (len(sample), *arrays[0].shape[1:])):
            raise ValueError(
                f"keys[{index}] has shape {list(key.shape)}, not {list(wanted)}: "
                "every token needs a key, and all keys the same shape"
            )
        if key.dtype.kind not in "iu":
            raise TypeError(f"keys[{index}] must hold integers, got {key.dtype}")
        tokens = sample[: reach[index], None].astype(TOKEN).view(np.uint8)
        key = key[: reach[index]]
        rows = key.astype(f">u{widest}", order="C").reshape(len(tokens), -1).view(np.uint8)
        keyed.append(np.hstack([tokens, rows]).tobytes())
        width = TOKEN.itemsize + rows.shape[1]
    return keyed, width


def depth_first(words: list[bytes], width: int, min_shared: int) -> tuple[np.ndarray, np.ndarray]:
    """The samples in dictionary order, and the tokens that each shares with the one before it.

    A token takes `width` bytes. Equal samples stay in input order.
    """
    order = sorted(range(len(words)), key=words.__getitem__)
    shared = []
    least = min_shared * width
    for first, second in pairwise([b"", *map(words.__getitem__, order)]):
        related = len(first) >= least and first[:least] == second[:least]
        shared.append(_common_bytes(first, second) // width if related else 0)
    return np.array(order, np.int64), np.array(shared, np.int64)


def _common_bytes(first: bytes, second: bytes) -> int:
    """The length of the common prefix, where `first` sorts before `second`."""
    if second.startswith(first):
        return len(first)
    count = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, count) != np.frombuffer(second, np.uint8, count)
    return int(differs.argmax())
