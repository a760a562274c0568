"""The experts that a sampler sent each token to, in each form that servers and files have."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_megatron._data.arrays import on_host
from rl_megatron._data.rank_local import ROUTING
from rl_megatron._errors import InputError, shown


def checked_routing(
    given: Any, tokens: int, *, experts: int, top_k: int, layers: int, expert_layers: Sequence[int]
) -> np.ndarray:
    """Ids of shape `(tokens - 1, expert layers, top k)`. Servers' rows for dense layers go."""
    if not experts:
        raise InputError(f"there are {ROUTING}, but the model has no experts")
    shape = (tokens - 1, len(expert_layers), top_k)
    ids = _as_array(given, shape)
    if ids.shape == (tokens - 1, layers, top_k) != shape:
        ids = ids[:, list(expert_layers)]
    if ids.shape != shape:
        raise InputError(
            f"{ROUTING} has shape {list(ids.shape)}, and needs {list(shape)}: each token but the "
            "last, the model's layers with experts, and its experts for each token"
        )
    if ids.size and (ids.min() < 0 or ids.max() >= experts):
        at = tuple(np.argwhere((ids < 0) | (ids >= experts))[0])
        raise InputError(
            f"{_place(at)} is {ids[at]}, outside the model's experts (0 to {experts - 1})"
        )
    ids = np.ascontiguousarray(ids, np.min_scalar_type(experts - 1))
    if (repeats := _repeats(ids)).any():
        at = tuple(np.argwhere(repeats)[0])
        raise InputError(f"{_place(at)} is {ids[at].tolist()}, which names an expert twice")
    return ids


def routing_keys(ids: np.ndarray) -> np.ndarray:
    """A 32-bit hash for each token, of its experts in order. The last, which has none, gets 0."""
    keys = np.zeros(len(ids) + 1, np.uint32)
    if ids.size:
        rows = ids.reshape(len(ids), -1)
        # `| 1` below keeps every key apart from 0, which stands for no routing.
        factors = np.random.PCG64(0).random_raw(rows.shape[1])
        keys[:-1] = np.einsum("tc,c->t", rows, factors) >> np.uint64(32) | np.uint64(1)
    return keys


def routing_text(ids: Any) -> str:
    """Base64 of a `.npy` file, as vLLM sends it."""
    np.save(file := io.BytesIO(), np.asarray(ids))
    return base64.b64encode(file.getvalue()).decode()


def _as_array(given: Any, shape: tuple[int, int, int]) -> np.ndarray:
    try:
        ids = _decoded(given) if isinstance(given, str | bytes) else np.asarray(on_host(given))
    except Exception as error:  # a damaged header makes NumPy raise many unrelated types
        raise InputError(
            f"{ROUTING} must be nested lists of equal lengths, or base64 of int32 values or of a "
            f".npy file; it is {shown(given)} ({error})"
        ) from None
    rows, _, top_k = shape
    if ids.dtype.kind == "f" and ((abs(ids) < 2**31) & (ids == np.trunc(ids))).all():
        ids = ids.astype(np.int32)  # as a data frame writes integers
    if ids.dtype.kind not in "iu":
        raise InputError(f"{ROUTING} must hold integers, not {shown(given)}")
    if not rows and not ids.size:
        return ids.reshape(shape)
    is_flat = ids.ndim == 1 and rows and ids.size % (rows * top_k) == 0
    return ids.reshape(rows, -1, top_k) if is_flat else ids


def _decoded(text: str | bytes) -> np.ndarray:
    data = base64.b64decode(text[:0].join(text.split()), validate=True)  # type: ignore[arg-type]
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return np.load(io.BytesIO(data), allow_pickle=False)
    return np.frombuffer(data, "<i4")


def _repeats(ids: np.ndarray) -> np.ndarray:
    """For each token and layer. Comparing whole planes is far faster than sorting short rows."""
    planes = np.moveaxis(ids, 2, 0).copy()
    repeats = np.zeros(ids.shape[:2], bool)
    for choice in range(1, len(planes)):
        repeats |= (planes[:choice] == planes[choice]).any(0)
    return repeats


def _place(at: Sequence[int]) -> str:
    return ROUTING + "".join(f"[{index}]" for index in at)
