"""The built-in back ends, and choosing one."""

import os

import torch

from ._backend import Backend
from ._batch_invariant import BatchInvariantBackend
from ._flash import FlashBackend, VarlenBackend
from ._sdpa import SdpaBackend
from ._trial import agrees
from ._triton import TritonBackend

_OVERRIDE = "RL_ATTENTION_BACKEND"


class NumbaBackend(BatchInvariantBackend):
    name = "numba"
    module = "._cpu.launch"

    def refusal(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        return None if device.type == "cpu" else "it needs tensors on the CPU"


class PairedNumbaBackend(NumbaBackend):
    name = "numba_pairs"
    takes_pairs = True


_VARLEN = VarlenBackend()
_FLASH = FlashBackend()
_TRITON = TritonBackend()
_NUMBA = NumbaBackend()
_SDPA = SdpaBackend()
BACKENDS: dict[str, Backend] = {
    b.name: b for b in (_VARLEN, _FLASH, _TRITON, _NUMBA, PairedNumbaBackend(), _SDPA)
}
# Best first.
_BY_DEVICE: dict[str, list[Backend]] = {"cuda": [_VARLEN, _FLASH, _TRITON, _SDPA], "cpu": [_NUMBA]}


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
    """The back end that `attention` uses for `q`: the one asked for, or else the best present.

    `exact` asks for one that has exact mode, as trees, the KV cache, sinks and values of another
    width than the keys need too. For other calls, `RL_ATTENTION_BACKEND` may name the default.
    """
    device = q.device
    source = ""
    if backend is None and not exact and (backend := os.environ.get(_OVERRIDE) or None):
        source = f"{_OVERRIDE}: "
        if backend not in BACKENDS:
            raise ValueError(f"{source}{backend!r} is not one of {', '.join(BACKENDS)}")
    best = _BY_DEVICE.get(device.type, [_SDPA])
    candidates = best if backend is None else [find_backend(backend)]
    reasons = []
    for candidate in candidates:
        reason = candidate.refusal(device, q.dtype, q.shape[-1])
        if reason is None and exact and not isinstance(candidate, BatchInvariantBackend):
            reason = "it has no exact mode, trees or KV cache, and no sinks or unequal widths"
        if reason is None and backend is None and isinstance(candidate, FlashBackend):
            reason = _doubt(candidate, q)
        if reason is None:
            return candidate
        reasons.append(f"back end {candidate.name!r} cannot run this call: {reason}")
    raise ValueError(source + "; ".join(reasons))


def _doubt(candidate: Backend, q: torch.Tensor) -> str | None:
    """Another library's kernels are chosen only once they have agreed with ours on this device."""
    kind = q.device, q.dtype, q.shape[-1]
    if _TRITON.refusal(*kind) is None and agrees(candidate, _TRITON, *kind):
        return None
    return "it has not agreed with ours here"
