"""Context parallelism and sequence packing, with losses and metrics that no split changes."""

from ._batch import Batch
from ._layout import Layout
from ._metrics import Metrics
from ._packed import Packed
from ._scale import loss_scale, megatron_loss
from ._shard import Shard
from ._weights import token_weights, weighted_sum
from ._whiten import whiten

__all__ = [
    "Batch",
    "Layout",
    "Metrics",
    "Packed",
    "Shard",
    "loss_scale",
    "megatron_loss",
    "token_weights",
    "weighted_sum",
    "whiten",
]
