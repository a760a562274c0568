"""Policy and value losses, one value per token. Weighting and summing are the caller's."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import portable
from .._common.checks import check_positive, check_range, widened
from .ratios import bounded


class TokenLoss(NamedTuple):
    """Each token's loss, and whether a clip decided it (bool; its mean is the clip fraction)."""

    loss: Tensor
    clipped: Tensor


def ppo_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
) -> TokenLoss:
    """`-min(r A, clip(r, 1 - clip_low, 1 + clip_high) A)`, where `r` is the probability ratio.

    `dual_clip`, above 1, also caps the loss at `-dual_clip * A` where `A` is negative.
    """
    if dual_clip is not None and not dual_clip > 1:
        raise ValueError(f"dual_clip must be above 1, not {dual_clip}")
    _, ratio, advantages = _policy_terms(log_probs, old_log_probs, advantages)
    loss, clipped = _clipped_surrogate(ratio, advantages, clip_low, clip_high)
    if dual_clip is None:
        return TokenLoss(loss, clipped)
    capped = (advantages < 0) & (ratio > dual_clip)
    return TokenLoss(torch.where(capped, -dual_clip * advantages, loss), clipped | capped)


def gspo_loss(
    log_probs: Tensor,
    mean_log_ratio: Tensor,
    advantages: Tensor,
    *,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
) -> TokenLoss:
    """GSPO: the clipped loss on one ratio per sample, `exp(mean_log_ratio)`.

    `mean_log_ratio` holds, for each token, its sample's mean of new minus old log-probabilities
    (`sequence_log_ratio`). It is taken as a constant and the gradient goes through `log_probs`:
    the paper's GSPO-token, whose mean over a sample has GSPO's value and gradient.
    """
    new, mean, advantages = widened(
        log_probs=log_probs, mean_log_ratio=mean_log_ratio, advantages=advantages
    )
    ratio = portable.exp(bounded(mean.detach() + (new - new.detach())))
    return _clipped_surrogate(ratio, advantages.detach(), clip_low, clip_high)


def cispo_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    *,
    clip_low: float = 1.0,
    clip_high: float = 4.0,
) -> TokenLoss:
    """CISPO: `-clip(r, 1 - clip_low, 1 + clip_high) A log_probs`, with the clipped ratio constant.

    Clipped tokens keep a gradient. The default `clip_low` leaves the ratio unbounded below.
    """
    new, ratio, advantages = _policy_terms(log_probs, old_log_probs, advantages)
    low, high = _ratio_bounds(clip_low, clip_high)
    weight = ratio.detach().clamp(low, high)
    return TokenLoss(-weight * advantages * new, (ratio < low) | (ratio > high))


def sapo_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    *,
    tau_positive: float = 1.0,
    tau_negative: float = 1.05,
) -> TokenLoss:
    """SAPO: `-(4 / tau) sigmoid(tau (r - 1)) A`, with `tau` chosen by the sign of `A`.

    The gate is smooth, so no token is reported as clipped.
    """
    check_positive("tau_positive", tau_positive)
    check_positive("tau_negative", tau_negative)
    _, ratio, advantages = _policy_terms(log_probs, old_log_probs, advantages)
    tau = torch.full_like(ratio, tau_negative).masked_fill(advantages > 0, tau_positive)
    gate = 4 / tau * portable.sigmoid(tau * (ratio - 1))
    return TokenLoss(-gate * advantages, torch.zeros_like(ratio, dtype=torch.bool))


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float | None = 0.2
) -> TokenLoss:
    """Half the squared error of `values`, or of `values` kept within `clip` of the old ones.

    The larger of the two counts. `clip=None` gives the plain error.
    """
    new, old, returns = widened(values=values, old_values=old_values, returns=returns)
    old = old.detach()
    returns = returns.detach()
    error = (new - returns).square() / 2
    if clip is None:
        return TokenLoss(error, torch.zeros_like(error, dtype=torch.bool))
    check_range("clip", clip, 0)
    held_error = (new.clamp(old - clip, old + clip) - returns).square() / 2
    clipped = held_error > error
    return TokenLoss(torch.where(clipped, held_error, error), clipped)


def _policy_terms(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    new, old, advantages = widened(
        log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages
    )
    return new, portable.exp(bounded(new - old.detach())), advantages.detach()


def _ratio_bounds(clip_low: float, clip_high: float) -> tuple[float, float]:
    check_range("clip_low", clip_low, 0)
    check_range("clip_high", clip_high, 0)
    return 1 - clip_low, 1 + clip_high


def _clipped_surrogate(
    ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> TokenLoss:
    low, high = _ratio_bounds(clip_low, clip_high)
    clipped = ((advantages > 0) & (ratio > high)) | ((advantages < 0) & (ratio < low))
    return TokenLoss(-advantages * torch.where(clipped, ratio.clamp(low, high), ratio), clipped)
