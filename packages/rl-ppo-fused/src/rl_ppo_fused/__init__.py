"""Fused log-probabilities, entropy, sampling, advantages and PPO losses."""

from ._advantages import (
    GaeResult,
    gae,
    grpo_advantages,
    reinforce_pp_advantages,
    rloo_advantages,
)
from ._arguments import KeptIds
from ._draw import Draw, draw, linear_draw
from ._kernels import kernel_name
from ._linear import linear_log_probs
from ._linear_loss import HeadLoss, linear_loss
from ._log_probs import LogProbs, log_probs
from ._losses import TokenLoss, cispo_loss, gspo_loss, ppo_loss, sapo_loss, value_loss
from ._model import model_log_probs, model_loss
from ._order import FixedOrder
from ._ratios import importance_weights, kl_estimate, sequence_log_ratio

__all__ = [
    "Draw",
    "FixedOrder",
    "GaeResult",
    "HeadLoss",
    "KeptIds",
    "LogProbs",
    "TokenLoss",
    "cispo_loss",
    "draw",
    "gae",
    "grpo_advantages",
    "gspo_loss",
    "importance_weights",
    "kernel_name",
    "kl_estimate",
    "linear_draw",
    "linear_log_probs",
    "linear_loss",
    "log_probs",
    "model_log_probs",
    "model_loss",
    "ppo_loss",
    "reinforce_pp_advantages",
    "rloo_advantages",
    "sapo_loss",
    "sequence_log_ratio",
    "value_loss",
]
