"""Whatever needs all of a batch's rewards is settled here, before any cut."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

import rl_cp
import rl_ppo_fused
from rl_megatron._batch.token_batch import TokenBatch, lengths_of
from rl_megatron._config import Algorithm
from rl_megatron._errors import InputError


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

    def advantages(self, algorithm: Algorithm, values: Tensor | None) -> tuple[Tensor, Tensor]:
        """The columns of advantages and of returns, which are a critic's targets."""
        rewards = torch.tensor(self.rewards, dtype=torch.float64)
        numbers: dict[object, int] = {}
        groups = [
            numbers.setdefault(self.batch[indices[0]].group_index, len(numbers))
            for indices in self._members
        ]
        if algorithm.advantage in ("normalized", "centered"):
            normalize = algorithm.advantage == "normalized"
            rewards = rl_ppo_fused.grpo_advantages(rewards, groups, normalize=normalize)
        elif algorithm.advantage == "leave_one_out":
            rewards = rl_ppo_fused.rloo_advantages(rewards, groups)
        # Without a critic, GAE on zero values with lambda 1 is the discounted return.
        advantages, returns = rl_ppo_fused.gae(
            rewards[self._rollout_of].float(),
            self.batch.new_column() if values is None else values,
            self.batch.lengths.response_lengths,
            mask=self.batch.lengths.loss_mask,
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
