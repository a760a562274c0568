"""Context-parallel layouts, losses and metrics that do not notice the split."""

from ._batch import Batch
from ._layout import Layout
from ._packed import Packed
from ._shard import Shard
from ._weights import loss_scale, megatron_loss, token_weights, weighted_sum

__all__ = [
    "Batch",
    "Layout",
    "Packed",
    "Shard",
    "loss_scale",
    "megatron_loss",
    "token_weights",
    "weighted_sum",
]
