"""Which kernels a device gets."""

import functools
import importlib
import importlib.util
import os
import platform
from typing import Literal, Protocol, cast

import torch
from torch import Tensor

from ._arguments import KeptIds
from ._checks import check_choice
from ._rows import Rows
from ._sampling import Sampling

KernelName = Literal["numba", "triton", "torch"]
_OVERRIDE = "RL_PPO_FUSED_KERNEL"


class Kernels(Protocol):
    """See `_softmax` for the numbers. Matrices are not empty, and their columns are adjacent."""

    def partials(self, logits: Tensor, rows: Rows, entropy: bool, parts: int = 1) -> Tensor:
        """`[parts, PARTIALS, tokens]`, for that many equal parts of the columns."""

    def gradient(
        self, logits: Tensor, rows: Rows, coefficients: Tensor, entropy: bool, out: Tensor
    ) -> None:
        """`out` has any of the three float types, and may be `logits` itself."""


class DrawKernels(Protocol):
    """See `_sampling` for the rules. Matrices are as for `Kernels`."""

    def truncate(self, logits: Tensor, rows: Sampling) -> tuple[Tensor, KeptIds]:
        """Each whole row's lowest kept logit, or -inf if it keeps all, and its kept ids."""

    def choose(self, logits: Tensor, rows: Sampling, floors: Tensor | None) -> Tensor:
        """`[parts, 2, tokens]`: the best score and its id, in ascending parts of the columns."""


def kernel_name(device: torch.device | str) -> KernelName:
    """The kernels that tensors on `device` get: "numba" on CPU, "triton" on CUDA, else "torch".

    The environment variable `RL_PPO_FUSED_KERNEL` overrides the choice.
    """
    kind = torch.device(device).type
    if forced := os.environ.get(_OVERRIDE):
        check_choice(_OVERRIDE, forced, ("numba", "triton", "torch"))
        interpreted = forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
        if kind != {"numba": "cpu", "triton": "cuda"}.get(forced, kind) and not interpreted:
            raise ValueError(f"{_OVERRIDE} asks for {forced} kernels, which cannot run on {kind}")
        return cast(KernelName, forced)
    if kind == "cpu" and _numba_suits_this_cpu():
        return "numba"
    if kind == "cuda" and _has_triton():
        return "triton"
    return "torch"


def kernels_for(device: torch.device) -> Kernels:
    return cast(Kernels, importlib.import_module(f"._kernels_{kernel_name(device)}", __package__))


def draw_kernels_for(device: torch.device) -> DrawKernels:
    return cast(DrawKernels, importlib.import_module(f"._draw_{kernel_name(device)}", __package__))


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
