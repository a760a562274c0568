"""Advantages, worked out in float64 on the CPU and returned in float32 on the inputs' device."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import portable
from .._common.checks import check_positive, check_range, check_tensor
from .ragged import Lengths, Ragged

Groups = Tensor | Sequence[Hashable]


class GaeResult(NamedTuple):
    """One value per token, 0 at masked ones. `returns` is the critic's target."""

    advantages: Tensor
    returns: Tensor


def gae(
    rewards: Tensor,
    values: Tensor,
    lengths: Lengths,
    *,
    mask: Tensor | None = None,
    token_rewards: Tensor | None = None,
    gamma: float = 1.0,
    lam: float = 0.95,
) -> GaeResult:
    """Generalised advantage estimation over samples laid end to end.

    `rewards` has one number per sample, paid at its last trained token. `values`, `mask` and
    `token_rewards` (a KL penalty, say) have one per token. A masked token is not a step: it is
    not discounted over, and its value and reward are ignored.
    """
    check_tensor("values", values, ("tokens",))
    samples = Ragged.of(lengths, mask, len(values))
    baseline = samples.on_trained("values", values)
    advantages = _scan(_checked(rewards), token_rewards, baseline, samples, gamma, lam)
    return GaeResult(_result(advantages, values), _result(advantages + baseline, values))


def grpo_advantages(
    rewards: Tensor, groups: Groups, *, normalize: bool = True, eps: float = 1e-6
) -> Tensor:
    """Per sample, `(reward - group mean) / (unbiased group deviation + eps)`.

    `groups` has a label per sample, in any order. `normalize=False` leaves the division out.
    """
    check_positive("eps", eps)
    centred, group, size = _centre(_checked(rewards), groups)
    if normalize:
        variance = _group_sum(centred.square(), group) / (size - 1).clamp(min=1)
        centred = centred / (portable.sqrt(variance) + eps)
    return _result(centred, rewards)


def rloo_advantages(rewards: Tensor, groups: Groups) -> Tensor:
    """Per sample, its reward minus the mean of the others in its group; 0 for a group of one."""
    centred, _, size = _centre(_checked(rewards), groups)
    return _result(centred * size / (size - 1).clamp(min=1), rewards)


def reinforce_pp_advantages(
    rewards: Tensor,
    lengths: Lengths,
    *,
    groups: Groups | None = None,
    mask: Tensor | None = None,
    token_rewards: Tensor | None = None,
    gamma: float = 1.0,
    whiten: bool = True,
) -> Tensor:
    """REINFORCE++: per token, the discounted return, whitened over all trained tokens.

    With `groups` it is the baseline variant, which first takes the group's mean off each reward.
    Pass `whiten=False` if this is only a part of the batch. The rest is as for `gae`.
    """
    samples = Ragged.of(lengths, mask)
    final = _checked(rewards) if groups is None else _centre(_checked(rewards), groups)[0]
    no_values = torch.zeros_like(samples.trained, dtype=torch.float64)
    returns = _scan(final, token_rewards, no_values, samples, gamma, lam=1.0)
    if whiten and samples.trained.any():
        steps = returns[samples.trained]
        steps -= steps.max()
        steps -= portable.sum(steps) / len(steps)
        variance = portable.sum(steps * steps) / max(len(steps) - 1, 1)
        returns[samples.trained] = steps / portable.sqrt(variance + 1e-8)
    return _result(returns, rewards)


def _checked(rewards: Tensor) -> Tensor:
    check_tensor("rewards", rewards, ("samples",))
    rewards = rewards.detach().cpu().double().contiguous()
    if not rewards.isfinite().all():
        sample = int((~rewards.isfinite()).nonzero()[0])
        raise ValueError(f"rewards must be finite, but sample {sample} has {rewards[sample]}")
    return rewards


def _result(values: Tensor, like: Tensor) -> Tensor:
    return values.float().to(like.device)


def _scan(
    rewards: Tensor,
    token_rewards: Tensor | None,
    values: Tensor,
    samples: Ragged,
    gamma: float,
    lam: float,
) -> Tensor:
    from .gae_cpu import scan  # importing numba is slow, so it waits until it is needed

    check_range("gamma", gamma, 0, 1)
    check_range("lam", lam, 0, 1)
    check_tensor("rewards", rewards, tuple(samples.lengths.shape))
    advantages = torch.zeros_like(values)
    if token_rewards is None:
        paid = torch.zeros_like(values)
    else:
        paid = samples.on_trained("token_rewards", token_rewards)
    inputs = (rewards, paid, values, samples.lengths, samples.trained)
    scan(*(x.numpy() for x in inputs), float(gamma), float(lam), advantages.numpy())
    return advantages


def _centre(rewards: Tensor, groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
    """Per sample: its reward minus the group's mean, the group's first sample, the group's size."""
    if len(groups) != len(rewards):
        raise ValueError(f"there are {len(rewards)} rewards but {len(groups)} group labels")
    if isinstance(groups, Tensor):
        check_tensor("groups", groups, ("samples",))
        labels = groups.tolist()
    else:
        # Tensors hash by identity, which would make each a group of its own.
        labels = [label.item() if isinstance(label, Tensor) else label for label in groups]
    first: dict[Hashable, int] = {}
    leaders = [first.setdefault(label, sample) for sample, label in enumerate(labels)]
    group = torch.from_numpy(np.array(leaders, np.int64))
    # The mean of equal rewards can round away from them; the mean of zeros cannot.
    shifted = rewards - rewards[group]
    size = _group_sum(torch.ones_like(rewards), group)
    return shifted - _group_sum(shifted, group) / size, group, size


def _group_sum(values: Tensor, group: Tensor) -> Tensor:
    return torch.zeros_like(values).index_add_(0, group, values)[group]
