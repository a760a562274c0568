"""Choosing a back end."""

import torch

from ._backend import Backend, ExactBackend
from ._flash import FlashBackend
from ._sdpa import SdpaBackend
from ._triton import TritonBackend

# Best first.
BACKENDS: dict[str, Backend] = {b.name: b for b in (FlashBackend(), TritonBackend(), SdpaBackend())}


def find_backend(backend: str | Backend) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name or a Backend instance, not {backend!r}")
    if backend not in BACKENDS:
        raise ValueError(f"unknown back end {backend!r}; choose from {', '.join(BACKENDS)}")
    return BACKENDS[backend]


def select_backend(
    q: torch.Tensor, backend: str | Backend | None = None, *, exact: bool = False
) -> Backend:
    """The back end that `attention` uses for `q`: the one asked for, or else the best present."""
    if backend is not None:
        candidates = [find_backend(backend)]
    elif q.is_cuda:
        candidates = list(BACKENDS.values())
    else:
        candidates = [BACKENDS["sdpa"]]
    reasons = []
    for candidate in candidates:
        reason = candidate.refusal(q.device, q.dtype, q.shape[-1])
        if reason is None and exact:
            if isinstance(candidate, ExactBackend):
                reason = candidate.exact_refusal(q.device)
            else:
                reason = "it has no exact mode"
        if reason is None:
            return candidate
        reasons.append(f"back end {candidate.name!r} cannot run this call: {reason}")
    raise ValueError("; ".join(reasons))
