"""Samples with their per-token fields in NumPy arrays, a tenth of the size of lists."""

from dataclasses import replace
from typing import Any

import numpy as np

from rl_megatron._data.rank_local import RankLocal
from rl_megatron._data.sample import Sample

_DTYPES = {
    "tokens": np.int32,
    "loss_mask": np.bool_,
    "rollout_log_probs": np.float32,
    "rollout_top_p_token_ids": np.int32,
    "rollout_top_p_token_offsets": np.int32,
}


def in_arrays(sample: Sample) -> Sample:
    """A valid sample, in which a masked token's missing log-probability has become 0."""
    arrays: dict[str, Any] = {}
    with np.errstate(over="ignore"):
        for name, dtype in _DTYPES.items():
            values = getattr(sample, name)
            if values is not None and not isinstance(values, RankLocal):
                arrays[name] = np.require(on_host(values), dtype, ("C", "W"))
    log_probs = arrays.get("rollout_log_probs")
    mask = arrays.get("loss_mask")
    if log_probs is not None and mask is not None:
        is_usable = mask | np.isfinite(log_probs)
        if not is_usable.all():
            arrays["rollout_log_probs"] = np.where(is_usable, log_probs, np.float32(0))
    return replace(sample, **arrays)


def on_host(values: Any) -> Any:
    """A tensor as an array, and anything else as it is."""
    if not hasattr(values, "numpy"):
        return values
    return (values.float() if values.is_floating_point() else values).numpy(force=True)
