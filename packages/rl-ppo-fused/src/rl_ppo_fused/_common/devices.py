"""Which kernels a device gets."""

import functools
import importlib
import importlib.util
import os
import platform
from types import ModuleType
from typing import Literal, cast

import torch

from .checks import check_choice

KernelName = Literal["numba", "triton", "torch"]
_OVERRIDE = "RL_PPO_FUSED_KERNEL"
_MODULES = {"numba": "cpu", "triton": "cuda", "torch": "reference"}


def kernel_name(device: torch.device | str) -> KernelName:
    """The kernels that tensors on `device` get: "numba" on CPU, "triton" on CUDA, else "torch".

    The environment variable `RL_PPO_FUSED_KERNEL` overrides the choice.
    """
    kind = torch.device(device).type
    if forced := os.environ.get(_OVERRIDE):
        check_choice(_OVERRIDE, forced, tuple(_MODULES))
        interpreted = forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
        if kind != {"numba": "cpu", "triton": "cuda"}.get(forced, kind) and not interpreted:
            raise ValueError(f"{_OVERRIDE} asks for {forced} kernels, which cannot run on {kind}")
        return cast(KernelName, forced)
    if kind == "cpu" and _numba_suits_this_cpu():
        return "numba"
    if kind == "cuda" and _has_triton():
        return "triton"
    return "torch"


def kernels_for(operation: str, device: torch.device) -> ModuleType:
    """The module in the folder `operation` that has the device's kernels.

    It is imported at first use, since numba and Triton are slow to import.
    """
    return importlib.import_module(f"..{operation}.{_MODULES[kernel_name(device)]}", __package__)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _numba_suits_this_cpu() -> bool:
    from numba.core import codegen, config

    if config.DISABLE_JIT:
        return False
    if platform.machine().lower() in ("aarch64", "arm64"):
        return True
    # Without F16C, LLVM converts float16 through a library that numba does not link.
    features = (
        codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    )
    return "+f16c" in features
