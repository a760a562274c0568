"""Everything that we import from Megatron Core."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from rl_megatron._dist.quiet import without_notices
from rl_megatron._dist.startup import collecting_rarely

_compile = torch.compile


def _compile_when_called(function: Any = None, **options: Any) -> Callable[..., Any]:
    """`torch.compile`, which imports the compiler as soon as it is given a function."""
    if function is None:
        return functools.partial(_compile_when_called, **options)
    compiled = functools.cache(lambda: _compile(function, **options))
    return functools.wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))


with without_notices(), collecting_rarely(), contextlib.ExitStack() as _stack:
    # Megatron names torch.jit.script while it is imported, and never calls it. torch 2.16 has none.
    if not hasattr(torch.jit, "script"):
        _stack.enter_context(mock.patch.object(torch.jit, "script", None, create=True))
    # It compiles dozens of functions that our layers never call.
    _stack.enter_context(mock.patch.object(torch, "compile", _compile_when_called))
    # It imports wandb, if that is installed, for timers that we do not use.
    if "wandb" not in sys.modules:
        sys.modules["wandb"] = None  # type: ignore[assignment]
        _stack.callback(sys.modules.pop, "wandb")
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import ModuleSpec, TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

__all__ = [
    "DistributedDataParallel",
    "DistributedDataParallelConfig",
    "GPTModel",
    "ModuleSpec",
    "OptimizerConfig",
    "PackedSeqParams",
    "TransformerBlockSubmodules",
    "TransformerConfig",
    "get_forward_backward_func",
    "get_megatron_optimizer",
    "parallel_state",
    "tensor_parallel",
]
