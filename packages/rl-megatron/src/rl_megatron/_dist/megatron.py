"""Everything that we import from Megatron Core."""

import contextlib
from unittest import mock

import torch

from rl_megatron._dist.quiet import without_notices

# Megatron names torch.jit.script while it is imported, and never calls it. torch 2.16 has none.
with without_notices(), contextlib.ExitStack() as _stack:
    if not hasattr(torch.jit, "script"):
        _stack.enter_context(mock.patch.object(torch.jit, "script", None, create=True))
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
