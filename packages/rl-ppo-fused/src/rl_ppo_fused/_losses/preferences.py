"""Losses over whole answers, from which of two is preferred, or from a yes or a no for one.

Each takes a number for each answer, and returns a loss for each pair or answer. An answer's
*log-ratio* is the sum of its tokens' log-probabilities, less that sum under the reference.
"""

import torch
from torch import Tensor

from .. import portable
from .._common.checks import check_positive, check_range, check_tensor, widened


def bradley_terry_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """A reward model's loss, from its scores: `-log sigmoid(chosen - rejected)`."""
    return -portable.log_sigmoid(_difference(chosen, rejected))


def dpo_loss(chosen: Tensor, rejected: Tensor, *, beta: float = 0.1) -> Tensor:
    """DPO, from each side's log-ratio: `-log sigmoid(beta * (chosen - rejected))`."""
    check_positive("beta", beta)
    return -portable.log_sigmoid(beta * _difference(chosen, rejected))


def ipo_loss(chosen: Tensor, rejected: Tensor, *, beta: float = 0.1) -> Tensor:
    """IPO, from each side's log-ratio *per token*: `(chosen - rejected - 1 / (2 * beta))²`."""
    check_positive("beta", beta)
    return (_difference(chosen, rejected) - 1 / (2 * beta)).square()


def simpo_loss(
    chosen: Tensor, rejected: Tensor, *, beta: float = 0.1, gamma: float = 0.5
) -> Tensor:
    """SimPO, from each side's log-probability *per token*. It needs no reference.

    The loss is `-log sigmoid(beta * (chosen - rejected) - gamma)`.
    """
    check_positive("beta", beta)
    check_range("gamma", gamma, 0)
    return -portable.log_sigmoid(beta * _difference(chosen, rejected) - gamma)


def kto_loss(
    log_ratios: Tensor,
    desirable: Tensor,
    kl: float | Tensor,
    *,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> Tensor:
    """KTO, which pushes a desirable answer's log-ratio above `kl`, and any other's below it.

    Args:
        desirable: A boolean for each answer.
        kl: The batch's mean log-ratio of answers that follow other rows' prompts. It gets no
            gradient, and counts as 0 where it is negative.
    """
    check_positive("beta", beta)
    check_range("desirable_weight", desirable_weight, 0)
    check_range("undesirable_weight", undesirable_weight, 0)
    (ratios,) = widened(log_ratios=log_ratios)
    check_tensor("desirable", desirable, tuple(ratios.shape), (torch.bool,), ratios.device)
    baseline = torch.as_tensor(kl, dtype=ratios.dtype, device=ratios.device).detach()
    check_tensor("kl", baseline, ())
    gain = beta * (ratios - baseline.clamp(min=0))
    shortfall = portable.sigmoid(torch.where(desirable, -gain, gain))
    return torch.where(desirable, desirable_weight * shortfall, undesirable_weight * shortfall)


def _difference(chosen: Tensor, rejected: Tensor) -> Tensor:
    chosen, rejected = widened(chosen=chosen, rejected=rejected)
    return chosen - rejected
