"""Whatever needs all of a batch's rewards is settled here, before any cut."""

import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import rl_cp
import rl_ppo_fused
from rl_megatron._batch.token_batch import TokenBatch, lengths_of
from rl_megatron._config import Algorithm
from rl_megatron._dist.notices import warn_once
from rl_megatron._errors import InputError, shown


class Rollouts:
    """A batch seen as rollouts: the samples that share a `rollout_id`, and their reward."""

    def __init__(self, samples: TokenBatch) -> None:
        self.batch = samples
        members: dict[object, list[int]] = {}
        for index, sample in enumerate(samples):
            key = (index,) if sample.rollout_id is None else sample.rollout_id
            members.setdefault(key, []).append(index)
        self._members = list(members.values())
        self._rollout_of = [0] * len(samples)
        for rollout, indices in enumerate(self._members):
            for index in indices:
                self._rollout_of[index] = rollout
        self.rewards = [
            math.fsum(samples[index].reward for index in indices) / len(indices)
            for indices in self._members
        ]

    def metrics(self) -> dict[str, float]:
        groups: dict[object, set[float]] = {}
        for indices, reward in zip(self._members, self.rewards, strict=True):
            groups.setdefault(self.batch[indices[0]].group_index, set()).add(reward)
        return {
            "reward": math.fsum(self.rewards) / len(self.rewards),
            "equal_groups": sum(len(rewards) == 1 for rewards in groups.values()) / len(groups),
        }

    def advantages(
        self, algorithm: Algorithm, values: Tensor | None, penalties: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The columns of advantages and of returns, which are a critic's targets.

        A token pays its penalty where it stands. Where groups are compared, its rollout pays.
        """
        given, firsts, unit_of = self._ranked(algorithm)
        rewards = torch.tensor(given, dtype=torch.float64)
        paid = None if penalties is None else -penalties.cpu()
        if paid is not None and algorithm.advantage not in ("return", "gae"):
            units = torch.tensor(unit_of).repeat_interleave(self.batch.lengths.response_lengths)
            rewards += torch.from_numpy(np.bincount(units.numpy(), paid.numpy(), len(given)))
            paid = None
        numbers: dict[object, int] = {}
        groups = [numbers.setdefault(self.batch[at].group_index, len(numbers)) for at in firsts]
        if algorithm.advantage in ("normalized", "centered"):
            normalize = algorithm.advantage == "normalized"
            rewards = rl_ppo_fused.grpo_advantages(rewards, groups, normalize=normalize)
        elif algorithm.advantage == "leave_one_out":
            rewards = rl_ppo_fused.rloo_advantages(rewards, groups)
        # Without a critic, GAE on zero values with lambda 1 is the discounted return.
        advantages, returns = rl_ppo_fused.gae(
            rewards[unit_of].float(),
            self.batch.new_column() if values is None else values.cpu(),
            self.batch.lengths.response_lengths,
            mask=self.batch.lengths.loss_mask,
            token_rewards=paid,
            gamma=algorithm.gamma,
            lam=1.0 if values is None else algorithm.gae_lambda,
        )
        if algorithm.whiten:
            advantages = rl_cp.whiten(
                advantages, None, mask=self.batch.lengths.loss_mask, exact=True
            )
        return advantages, returns

    def mini_batches(self, algorithm: Algorithm, seed: str) -> list[list[int]]:
        """The samples of each optimizer step, over all epochs. A rollout is never divided."""
        count, order = algorithm.mini_batches, list(range(len(self._members)))
        if count > len(order):
            raise InputError(
                f"algorithm.mini_batches is {count}, but there are only {len(order)} rollouts"
            )
        generator, batches = random.Random(seed), []
        for _ in range(algorithm.epochs):
            generator.shuffle(order)
            for part in range(count):
                batches.append(sorted(i for at in order[part::count] for i in self._members[at]))
        return batches

    def token_weights(self, algorithm: Algorithm, indices: Sequence[int]) -> Tensor:
        """The column whose weighted sum is the algorithm's average over these samples."""
        samples, column = [self.batch[index] for index in indices], self.batch.new_column()
        column[self.batch.places(indices)] = rl_cp.token_weights(
            lengths_of(samples),
            algorithm.average,
            rollout_ids=[self._rollout_of[index] for index in indices],
            prompt_ids=[sample.group_index for sample in samples],
            length=algorithm.constant_length,
        )
        return column

    def _ranked(self, algorithm: Algorithm) -> tuple[list[float], list[int], list[int]]:
        """What competes in a group: each one's reward and first sample, and each sample's."""
        own = [float(sample.reward) for sample in self.batch]
        if algorithm.mixed_rewards == "keep":
            return own, list(range(len(own))), list(range(len(own)))
        firsts = [indices[0] for indices in self._members]
        pairs = ((firsts[rollout], index) for index, rollout in enumerate(self._rollout_of))
        mixed = next((pair for pair in pairs if own[pair[0]] != own[pair[1]]), None)
        if mixed and algorithm.mixed_rewards == "warn":
            warn_once(
                "The samples of rollout %s have different rewards, %g and %g, and each gets their "
                'mean. Set algorithm.mixed_rewards to "keep" to give each its own, or to "average" '
                "to go on without this warning.",
                shown(self.batch[mixed[0]].rollout_id),
                *(own[index] for index in mixed),
            )
        return self.rewards, firsts, self._rollout_of


def check_for_algorithm(batch: TokenBatch, algorithm: Algorithm) -> None:
    """Refuse samples that this algorithm cannot use, before any work."""
    Rollouts(batch).mini_batches(algorithm, "")
    if algorithm.correction != "none":
        for index in batch.trained:
            if batch[index].rollout_log_probs is None:
                raise InputError(
                    f"{batch.name(index)}: there are no rollout_log_probs, which "
                    "algorithm.correction needs"
                )
