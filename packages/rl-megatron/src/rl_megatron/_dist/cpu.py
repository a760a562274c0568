"""What Megatron Core needs to run without a GPU. Inactive where there is one.

Megatron's modules get a view of `torch` in which "cuda" means the CPU. The real `torch` module,
which the caller and `transformers` use, changes only inside `cuda_tensor_methods`.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from rl_megatron._dist.megatron import tensor_parallel


class _Overlay(ModuleType):
    """A module with some of its names replaced, and the real one left as it is."""

    def __init__(self, real: ModuleType, **replaced: Any) -> None:
        super().__init__(real.__name__)
        self.__dict__.update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    return None


def _no_state(*_args: Any, **_kwargs: Any) -> torch.Tensor:
    return torch.zeros(0, dtype=torch.uint8)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


@functools.cache
def _cpu_torch() -> ModuleType:
    stream = SimpleNamespace(synchronize=_nothing, wait_stream=_nothing)
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        current_stream=lambda *_: stream,
        synchronize=_nothing,
        # Our models have no dropout, so there is no device random state to keep.
        manual_seed=_nothing,
        get_rng_state=_no_state,
        set_rng_state=_nothing,
    )
    factories = ("empty", "ones", "tensor", "zeros")
    return _Overlay(torch, cuda=cuda, **{name: _on_cpu(getattr(torch, name)) for name in factories})


def adapt_megatron() -> None:
    """Point the Megatron modules imported so far at the CPU."""
    if torch.cuda.is_available():
        return
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = _cpu_torch()
    # These two reach CUDA's generators by names that the module imported itself.
    random = tensor_parallel.random
    vars(random).update(_get_cuda_rng_state=_no_state, _set_cuda_rng_state=_nothing)


@contextmanager
def cuda_tensor_methods() -> Iterator[None]:
    """While a model or optimizer is built: `.cuda()` stays put and `.type()` has CUDA names."""
    if torch.cuda.is_available():
        yield
        return
    real_type: Any = torch.Tensor.type

    # Megatron's optimizer tells dtypes apart by names such as torch.cuda.FloatTensor.
    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    with (
        mock.patch.object(torch.Tensor, "cuda", lambda tensor, *_args, **_kwargs: tensor),
        mock.patch.object(torch.Tensor, "type", cuda_type),
    ):
        yield
