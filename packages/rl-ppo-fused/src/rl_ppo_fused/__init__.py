"""Fused log-probabilities, entropy, sampling, advantages and PPO losses."""

from . import portable
from ._common.arguments import KeptIds
from ._common.devices import kernel_name
from ._common.order import FixedOrder
from ._head.api import linear_log_probs
from ._head.loss import HeadLoss, linear_loss
from ._integrations.transformers import model_log_probs, model_loss
from ._log_probs.api import LogProbs, log_probs
from ._losses.advantages import (
    GaeResult,
    gae,
    grpo_advantages,
    reinforce_pp_advantages,
    rloo_advantages,
)
from ._losses.clipped import TokenLoss, cispo_loss, gspo_loss, ppo_loss, sapo_loss, value_loss
from ._losses.preferences import bradley_terry_loss, dpo_loss, ipo_loss, kto_loss, simpo_loss
from ._losses.ratios import importance_weights, kl_estimate, sequence_log_ratio
from ._sampling.api import Draw, draw, linear_draw

__all__ = [
    "Draw",
    "FixedOrder",
    "GaeResult",
    "HeadLoss",
    "KeptIds",
    "LogProbs",
    "TokenLoss",
    "bradley_terry_loss",
    "cispo_loss",
    "dpo_loss",
    "draw",
    "gae",
    "grpo_advantages",
    "gspo_loss",
    "importance_weights",
    "ipo_loss",
    "kernel_name",
    "kl_estimate",
    "kto_loss",
    "linear_draw",
    "linear_log_probs",
    "linear_loss",
    "log_probs",
    "model_log_probs",
    "model_loss",
    "portable",
    "ppo_loss",
    "reinforce_pp_advantages",
    "rloo_advantages",
    "sapo_loss",
    "sequence_log_ratio",
    "simpo_loss",
    "value_loss",
]
