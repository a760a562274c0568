"""A whole batch of samples: whatever needs all of them is settled here, before any cut."""

import itertools
import math
import random
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

import rl_cp
import rl_ppo_fused
from rl_megatron._config import Algorithm
from rl_megatron._data.sample import Sample
from rl_megatron._errors import InputError


class Rollouts:
    """A *column* has one value for each response token, sample after sample."""

    def __init__(self, samples: Sequence[Sample], names: Sequence[str] | None = None) -> None:
        self.samples, self._names = samples, names
        self.batch = _batch(samples)
        self._starts = [0, *itertools.accumulate(sample.response_length for sample in samples)]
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
        counts = self.batch.trained_counts.tolist()
        self.trained = [index for index, count in enumerate(counts) if count]
        self.has_top_p = self._all_or_none("rollout_top_p_token_ids")

    def name(self, index: int) -> str:
        return f"samples[{index}]" if self._names is None else self._names[index]

    def fingerprint(self) -> int:
        """Differs, almost surely, between batches with other tokens, masks or rewards."""
        checksum = zlib.crc32(repr((self.rewards, self._members, self._starts)).encode())
        for part in (self.batch.loss_mask, *(sample.tokens for sample in self.samples)):
            checksum = zlib.crc32(torch.as_tensor(part).cpu().long().numpy().tobytes(), checksum)
        return checksum

    def places(self, indices: Sequence[int]) -> Tensor:
        """Where these samples' response tokens lie in a column."""
        spans = [torch.arange(self._starts[index], self._starts[index + 1]) for index in indices]
        return torch.cat([torch.zeros(0, dtype=torch.int64), *spans])

    def new_column(self) -> Tensor:
        return torch.zeros(self._starts[-1], dtype=torch.float32)

    def sampler_log_probs(self) -> Tensor | None:
        """The column of `rollout_log_probs`, if every trained sample has them."""
        if any(self.samples[index].rollout_log_probs is None for index in self.trained):
            return None
        column = self.new_column()
        for index in self.trained:
            given = self.samples[index].rollout_log_probs
            column[self._starts[index] : self._starts[index + 1]] = torch.as_tensor(given)
        return column

    def advantages(self, algorithm: Algorithm, values: Tensor | None) -> tuple[Tensor, Tensor]:
        """The columns of advantages and of returns, which are a critic's targets."""
        rewards = torch.tensor(self.rewards, dtype=torch.float64)
        numbers: dict[object, int] = {}
        groups = [
            numbers.setdefault(self.samples[indices[0]].group_index, len(numbers))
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
            self.new_column() if values is None else values,
            self.batch.response_lengths,
            mask=self.batch.loss_mask,
            gamma=algorithm.gamma,
            lam=1.0 if values is None else algorithm.gae_lambda,
        )
        if algorithm.whiten:
            advantages = rl_cp.whiten(advantages, None, mask=self.batch.loss_mask, exact=True)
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
        samples, column = [self.samples[index] for index in indices], self.new_column()
        column[self.places(indices)] = rl_cp.token_weights(
            _batch(samples),
            algorithm.average,
            rollout_ids=[self._rollout_of[index] for index in indices],
            prompt_ids=[sample.group_index for sample in samples],
            length=algorithm.constant_length,
        )
        return column

    def _all_or_none(self, field: str) -> bool:
        given = [getattr(self.samples[index], field) is not None for index in self.trained]
        if any(given) and not all(given):
            without, having = (self.name(self.trained[given.index(x)]) for x in (False, True))
            raise InputError(
                f"{without}: there are no {field}, but {having} has them; give them for all or "
                "for none"
            )
        return any(given)


def check_for_algorithm(rollouts: Rollouts, algorithm: Algorithm) -> None:
    """Refuse samples that this algorithm cannot use, before any work."""
    rollouts.mini_batches(algorithm, "")
    if algorithm.correction != "none":
        for index in rollouts.trained:
            if rollouts.samples[index].rollout_log_probs is None:
                raise InputError(
                    f"{rollouts.name(index)}: there are no rollout_log_probs, which "
                    "algorithm.correction needs"
                )


def _batch(samples: Sequence[Sample]) -> rl_cp.Batch:
    return rl_cp.Batch(
        [len(sample.tokens) for sample in samples],
        [sample.response_length for sample in samples],
        [sample.loss_mask for sample in samples],
    )
