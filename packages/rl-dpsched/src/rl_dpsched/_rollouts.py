"""Rollouts into steps."""

import random
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

from rl_dpsched._checks import as_list


class LeftoverWarning(UserWarning):
    """Some rollouts did not fill a step, and are in no step of the plan."""


def number_rollouts(name: str, ids: Any, num_samples: int) -> list[int]:
    """Each sample's rollout, counted from 0 in order of first appearance."""
    ids = as_list(name, ids)
    if len(ids) != num_samples:
        raise ValueError(f"{name} has {len(ids)} entries for {num_samples} samples")
    numbers: dict[Hashable, int] = {}
    rollouts = []
    for index, key in enumerate(ids):
        # A tensor hashes by identity, so equal ids in a list of tensors would not meet.
        if hasattr(key, "tolist"):
            key = key.tolist()
        if key is None or key != key:
            raise ValueError(f"{name}[{index}] is {key}; every sample needs a rollout id")
        try:
            rollouts.append(numbers.setdefault(key, len(numbers)))
        except TypeError:
            raise TypeError(f"{name}[{index}] must be hashable, got {key!r}") from None
    return rollouts


def shuffled(rollouts: list[int], seed: int) -> list[int]:
    """The rollouts under new numbers, in an order that depends on the seed alone."""
    # Only random() is used: Python keeps its sequence the same from release to release.
    draw = random.Random(seed).random
    numbers = sorted(range(max(rollouts, default=-1) + 1), key=lambda _: draw())
    return [numbers[rollout] for rollout in rollouts]


def fill_steps(rollouts: Sequence[int], per_step: int) -> tuple[list[list[int]], list[int]]:
    """The samples of each full step and the samples left over, rollout by rollout."""
    full_steps = (max(rollouts, default=-1) + 1) // per_step
    steps: list[list[int]] = [[] for _ in range(full_steps + 1)]
    for sample in sorted(range(len(rollouts)), key=rollouts.__getitem__):
        steps[rollouts[sample] // per_step].append(sample)
    return steps[:-1], steps[-1]


def warn_of_leftover(
    rollouts: Sequence[int], rest: Sequence[int], per_step: int, where: str, *, stacklevel: int
) -> None:
    count = max(rollouts) + 1
    warnings.warn(
        f"{count % per_step} of {count} rollouts ({len(rest)} samples) do not fill a step of "
        f"{per_step} and are {where}",
        LeftoverWarning,
        stacklevel=stacklevel,
    )
