"""Activations that have the same bits on any processor in exact mode, and are torch's otherwise."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops


def sigmoid(x: Tensor, ops: Ops) -> Tensor:
    """torch's is faster, but its bits follow the processor and the place in the tensor."""
    from rl_ppo_fused import portable  # it imports torch, which declaring a model does not need

    return portable.sigmoid(x) if ops.is_exact else x.sigmoid()


def softmax(logits: Tensor, ops: Ops) -> Tensor:
    """torch's is one kernel, but its bits follow the processor."""
    from rl_ppo_fused import portable  # it imports torch, which declaring a model does not need

    return portable.softmax(logits) if ops.is_exact else logits.softmax(1)
