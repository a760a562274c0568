"""Advantages, worked out in float64 on the CPU and returned in float32 on the inputs' device."""

import itertools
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
    centred, group, sizes = _centre(_checked(rewards), groups)
    if normalize:
        variances = np.bincount(group, centred * centred) / np.maximum(sizes - 1, 1)
        centred /= (np.sqrt(variances) + eps)[group]
    return _result(centred, rewards)


def rloo_advantages(rewards: Tensor, groups: Groups) -> Tensor:
    """Per sample, its reward minus the mean of the others in its group; 0 for a group of one."""
    centred, group, sizes = _centre(_checked(rewards), groups)
    size = sizes[group]
    return _result(centred * size / np.maximum(size - 1, 1), rewards)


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


def _checked(rewards: Tensor) -> np.ndarray:
    check_tensor("rewards", rewards, ("samples",))
    values = rewards.detach().cpu().double().contiguous().numpy()
    if not (finite := np.isfinite(values)).all():
        sample = finite.argmin()
        raise ValueError(f"rewards must be finite, but sample {sample} has {values[sample]}")
    return values


def _result(values: Tensor | np.ndarray, like: Tensor) -> Tensor:
    return torch.as_tensor(values, device="cpu").float().to(like.device)


def _scan(
    rewards: np.ndarray,
    token_rewards: Tensor | None,
    values: Tensor,
    samples: Ragged,
    gamma: float,
    lam: float,
) -> Tensor:
    from .gae_cpu import scan  # importing numba is slow, so it waits until it is needed

    check_range("gamma", gamma, 0, 1)
    check_range("lam", lam, 0, 1)
    check_tensor("rewards", torch.from_numpy(rewards), tuple(samples.lengths.shape))
    advantages = torch.zeros_like(values)
    if token_rewards is None:
        paid = torch.zeros_like(values)
    else:
        paid = samples.on_trained("token_rewards", token_rewards)
    inputs = (paid, values, samples.lengths, samples.trained)
    scan(rewards, *(x.numpy() for x in inputs), float(gamma), float(lam), advantages.numpy())
    return advantages


def _centre(rewards: np.ndarray, groups: Groups) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each sample's reward minus its group's mean, its group's number, and each group's size."""
    if len(groups) != len(rewards):
        raise ValueError(f"there are {len(rewards)} rewards but {len(groups)} group labels")
    _, leaders, group, sizes = np.unique(
        _as_integers(groups), return_index=True, return_inverse=True, return_counts=True
    )
    # The mean of equal rewards can round away from them; the mean of zeros cannot.
    shifted = rewards - rewards[leaders][group]
    # bincount adds one sample after another, so its bits are the same on any processor.
    return shifted - (np.bincount(group, shifted) / sizes)[group], group, sizes


def _as_integers(groups: Groups) -> np.ndarray:
    """Integers that are equal where the labels are."""
    if isinstance(groups, Tensor):
        check_tensor("groups", groups, ("samples",))
        if not groups.is_floating_point():
            return groups.cpu().numpy()
        groups = groups.tolist()
    first: dict[Hashable, int] = {}
    numbers = np.fromiter(map(first.setdefault, groups, itertools.count()), np.int64)
    if any(isinstance(label, Tensor) for label in first):
        # Tensors hash by identity, which made each a group of its own.
        return _as_integers([x.item() if isinstance(x, Tensor) else x for x in groups])
    return numbers
