"""Which kernels a device gets."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType
from typing import Literal, cast

import torch

from .checks import check_choice

KernelName = Literal["numba", "triton", "torch"]
_OVERRIDE = "RL_PPO_FUSED_KERNEL"
_MODULES = {"numba": "cpu", "triton": "cuda", "torch": "reference"}
_may_force_torch = True


def keep_portable_kernels() -> None:
    """Ignore `RL_PPO_FUSED_KERNEL=torch` in this process, as torch's bits follow the processor."""
    global _may_force_torch
    _may_force_torch = False


def kernel_name(device: torch.device | str) -> KernelName:
    """The kernels that tensors on `device` get: "numba" on CPU, "triton" on CUDA, else "torch".

    The environment variable `RL_PPO_FUSED_KERNEL` overrides the choice.
    """
    kind = torch.device(device).type
    forced = os.environ.get(_OVERRIDE)
    if forced and (forced != "torch" or _may_force_torch):
        check_choice(_OVERRIDE, forced, tuple(_MODULES))
        interpreted = forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
        if kind != {"numba": "cpu", "triton": "cuda"}.get(forced, kind) and not interpreted:
            raise ValueError(f"{_OVERRIDE} asks for {forced} kernels, which cannot run on {kind}")
        return cast(KernelName, forced)
    if kind == "cpu" and _numba_compiles():
        return "numba"
    if kind == "cuda" and _has_triton():
        return "triton"
    return "torch"


def kernels_for(operation: str, device: torch.device) -> ModuleType:
    """The module in the folder `operation` that has the device's kernels.

    It is imported at first use, since numba and Triton are slow to import.
    """
    return _imported(operation, kernel_name(device))


@functools.cache
def _imported(operation: str, kernels: KernelName) -> ModuleType:
    return importlib.import_module(f"..{operation}.{_MODULES[kernels]}", __package__)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _numba_compiles() -> bool:
    from numba.core import config

    return not config.DISABLE_JIT
