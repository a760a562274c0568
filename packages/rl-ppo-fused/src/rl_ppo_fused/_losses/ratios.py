"""Comparing two policies on the sampled tokens: KL estimates and importance weights."""

from typing import Literal

import torch
from torch import Tensor

from .. import portable
from .._common.checks import check_choice, check_range, check_tensor, widened
from .ragged import Lengths, Ragged

MAX_LOG_RATIO = 20.0


def bounded(log_ratio: Tensor) -> Tensor:
    """Every log-ratio goes through here before `exp`, so values and gradients stay finite."""
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def kl_estimate(
    log_probs: Tensor, ref_log_probs: Tensor, kind: Literal["k1", "k2", "k3"] = "k3"
) -> Tensor:
    """Per token, an estimate of KL(policy || reference) from tokens that the policy sampled.

    With `d = log_probs - ref_log_probs`, k1 is `d`, k2 is `d² / 2` and k3 is `exp(-d) - 1 + d`.
    k3 clamps `d` to ±20, and has no gradient beyond that.
    """
    check_choice("kind", kind, ("k1", "k2", "k3"))
    new, reference = widened(log_probs=log_probs, ref_log_probs=ref_log_probs)
    log_ratio = new - reference.detach()
    if kind == "k1":
        return log_ratio
    if kind == "k2":
        return log_ratio.square() / 2
    log_ratio = bounded(log_ratio)
    return portable.expm1(-log_ratio) + log_ratio


def importance_weights(
    log_ratio: Tensor,
    *,
    mode: Literal["truncate", "mask"] = "truncate",
    low: float = 0.0,
    high: float = 2.0,
) -> Tensor:
    """Weights for token losses that correct for off-policy samples, or a sampler's mismatch.

    `log_ratio` is the trainer's old log-probability minus the sampler's: each token's own, or its
    sample's sum or mean (`sequence_log_ratio`) to correct by sequence. A ratio outside
    `[low, high]` is clamped to it ("truncate") or becomes 0 ("mask"). Weights have no gradient.
    """
    check_choice("mode", mode, ("truncate", "mask"))
    check_range("low", low, 0)
    check_range("high", high, low)
    ratio = portable.exp(bounded(widened(log_ratio=log_ratio)[0].detach()))
    if mode == "truncate":
        return ratio.clamp(low, high)
    return ratio.masked_fill((ratio < low) | (ratio > high), 0.0)


def sequence_log_ratio(
    log_probs: Tensor,
    other_log_probs: Tensor,
    lengths: Lengths,
    *,
    mask: Tensor | None = None,
    reduce: Literal["mean", "sum"] = "mean",
) -> Tensor:
    """For each token, the mean or sum of `log_probs - other_log_probs` over its sample.

    Samples lie end to end and must be whole. Masked tokens do not count. There is no gradient.
    """
    check_choice("reduce", reduce, ("mean", "sum"))
    new, other = widened(log_probs=log_probs, other_log_probs=other_log_probs)
    check_tensor("log_probs", new, ("tokens",))
    samples = Ragged.of(lengths, mask, len(new))
    sample = torch.repeat_interleave(samples.lengths)
    zeros = torch.zeros_like(samples.lengths, dtype=torch.float64)
    total = zeros.index_add(0, sample, samples.on_trained("log_probs", new - other))
    if reduce == "mean":
        total /= zeros.index_add(0, sample, samples.trained.double()).clamp(min=1)
    return total[sample].to(new)
