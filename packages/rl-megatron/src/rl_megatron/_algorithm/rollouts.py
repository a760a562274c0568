"""Whatever needs all of a batch's rewards is settled here, before any cut."""

import inspect
import math
import random
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import rl_cp
import rl_ppo_fused
from rl_envs.support import load_named
from rl_megatron._batch.token_batch import TokenBatch, lengths_of
from rl_megatron._config import Algorithm
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.section import names_code
from rl_megatron._data.sample import Sample, plain
from rl_megatron._dist.agree import together
from rl_megatron._dist.notices import warn_once
from rl_megatron._errors import InputError, shown

_SPAN_TOKENS = 1 << 16


class Rollouts:
    """A batch seen as rollouts: the samples that share a `rollout_id`, and their reward.

    In a batch of `pairs`, each two samples count as one rollout, so that no mini-batch parts them.
    """

    def __init__(self, samples: TokenBatch, *, pairs: bool = False) -> None:
        self.batch = samples
        members: dict[object, list[int]] = {}
        for index, sample in enumerate(samples):
            # A tuple, which no rollout_id can equal.
            key = (index,) if sample.rollout_id is None else sample.rollout_id
            members.setdefault(index // 2 if pairs else key, []).append(index)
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
    ) -> tuple[Tensor, Tensor | None]:
        """The column of advantages, and with a critic's `values` that of its targets.

        A token pays its penalty where it stands. Where groups are compared, its rollout pays.
        """
        given, firsts, unit_of = self._ranked(algorithm)
        rewards = torch.tensor(given, dtype=torch.float64)
        paid = None if penalties is None else -penalties.cpu()
        if paid is not None and algorithm.advantage not in ("return", "gae"):
            sums = list(map(sum_in_order, self.batch.by_sample(paid)))
            rewards += torch.from_numpy(np.bincount(unit_of, sums, len(given)))
            paid = None
        numbers: dict[object, int] = {}
        groups = [numbers.setdefault(self.batch[at].group_index, len(numbers)) for at in firsts]
        if algorithm.advantage in ("normalized", "centered"):
            normalize = algorithm.advantage == "normalized"
            rewards = rl_ppo_fused.grpo_advantages(rewards, groups, normalize=normalize)
        elif algorithm.advantage == "leave_one_out":
            rewards = rl_ppo_fused.rloo_advantages(rewards, groups)
        elif names_code(algorithm.advantage):
            rewards = together(lambda: self._custom(algorithm.advantage, rewards, groups, firsts))
        values = None if values is None else values.cpu()
        advantages, returns = self._by_token(algorithm, rewards[unit_of].float(), values, paid)
        if algorithm.whiten:
            # Every rank has the whole column. Exact sums do not depend on the number of threads.
            advantages = rl_cp.whiten(
                advantages, None, mask=self.batch.lengths.loss_mask, exact=True
            )
        return advantages, returns

    def mini_batches(self, algorithm: Algorithm, seed: str) -> list[list[int]]:
        """The samples of each optimizer step, over all epochs. A rollout is never divided."""
        count = algorithm.mini_batches
        order = list(range(len(self._members)))
        if count > len(order):
            raise InputError(
                f"algorithm.mini_batches is {count}, but there are only {len(order)} rollouts"
            )
        generator = random.Random(seed)
        batches = []
        for _ in range(algorithm.epochs):
            generator.shuffle(order)
            for part in range(count):
                batches.append(sorted(i for at in order[part::count] for i in self._members[at]))
        return batches

    def token_weights(self, algorithm: Algorithm, indices: Sequence[int]) -> Tensor:
        """The column whose weighted sum is the algorithm's average over these, which rise."""
        samples = [self.batch[index] for index in indices]
        weights = rl_cp.token_weights(
            self.batch.lengths if len(samples) == len(self.batch) else lengths_of(samples),
            algorithm.average,
            rollout_ids=[self._rollout_of[index] for index in indices],
            prompt_ids=[sample.group_index for sample in samples],
            length=algorithm.constant_length,
        )
        if len(samples) == len(self.batch):
            return weights
        column = self.batch.new_column()
        column[self.batch.places(indices)] = weights
        return column

    def _by_token(
        self, algorithm: Algorithm, rewards: Tensor, values: Tensor | None, paid: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """GAE works in float64, so it gets a few samples at a time."""
        batch = self.batch
        advantages, returns = batch.new_column(), None if values is None else batch.new_column()
        for samples, tokens in batch.spans(_SPAN_TOKENS):
            # Without a critic, GAE on zero values with lambda 1 is the discounted return.
            found = rl_ppo_fused.gae(
                rewards[samples],
                advantages[tokens] if values is None else values[tokens],
                batch.lengths.response_lengths[samples],
                mask=batch.lengths.loss_mask[tokens],
                token_rewards=None if paid is None else paid[tokens],
                gamma=algorithm.gamma,
                lam=1.0 if values is None else algorithm.gae_lambda,
            )
            advantages[tokens] = found.advantages
            if returns is not None:
                returns[tokens] = found.returns
        return advantages, returns

    def _custom(
        self, name: str, rewards: Tensor, groups: Sequence[int], firsts: Sequence[int]
    ) -> Tensor:
        """The advantages from a user's function, which is given one group at a time."""
        function = load_named(name, "advantage")
        takes_samples = "samples" in inspect.signature(function).parameters
        members: dict[int, list[int]] = {}
        for at, group in enumerate(groups):
            members.setdefault(group, []).append(at)
        advantages = torch.empty_like(rewards)
        for own in members.values():
            more = {"samples": [self.batch[firsts[at]] for at in own]} if takes_samples else {}
            given = function(rewards[own], **more)
            try:
                values = torch.as_tensor(given, dtype=torch.float64)
            except (TypeError, ValueError, RuntimeError):
                values = torch.zeros(0)
            if values.shape != (len(own),) or not values.float().isfinite().all():
                raise InputError(
                    f"{name} must return a finite number for each reward of a group, and gave "
                    f"{shown(plain(given))} for {shown(rewards[own].tolist())}"
                )
            advantages[own] = values
        return advantages

    def check_rollout_ids(self) -> None:
        """Refuse rival answers that share a `rollout_id`: a mean would erase what sets them apart.

        They are known by unequal rewards after the same prompt, or in a group of one rollout.
        """
        batch = self.batch
        sizes = Counter(batch[indices[0]].group_index for indices in self._members)
        for indices in self._members:
            firsts: dict[bytes, Sample] = {}
            for index in indices if len(indices) > 1 else ():
                sample = batch[index]
                prompt = sample.tokens[: len(sample.tokens) - sample.response_length].tobytes()
                first = firsts.setdefault(prompt if sizes[sample.group_index] > 1 else b"", sample)
                if first.reward != sample.reward:
                    raise InputError(
                        f"{batch.name(index)}: another answer has rollout_id "
                        f"{shown(sample.rollout_id)} too, so the rewards {float(first.reward):g} "
                        f"and {float(sample.reward):g} would be averaged, and their difference "
                        "lost. Only samples cut from one rollout share a rollout_id: give each "
                        'answer its own, or set algorithm.mixed_rewards to "keep" or "average"'
                    )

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


def sum_in_order(values: np.ndarray) -> float:
    """In float64, one after another. The order of NumPy's own `sum` changes between releases."""
    return float(values.cumsum(dtype=np.float64)[-1:].sum())


def check_for_algorithm(batch: TokenBatch, algorithm: Algorithm) -> None:
    """Refuse samples that this algorithm cannot use, before any work."""
    needs = needs_of(algorithm)
    if needs.data == "pairs":
        _check_pairs(batch)
    for index, sample in enumerate(batch if needs.data == "labelled" else ()):
        if sample.reward not in (0, 1):
            raise InputError(
                f"{batch.name(index)}: the reward must be 1 for a yes or 0 for a no, not "
                f"{float(sample.reward):g}"
            )
    rollouts = Rollouts(batch, pairs=needs.data == "pairs")
    # Only for its refusal of more mini-batches than rollouts.
    rollouts.mini_batches(algorithm, "")
    if needs.rewards and algorithm.mixed_rewards == "warn":
        rollouts.check_rollout_ids()
    for column in needs.columns:
        for index, sample in enumerate(batch):
            if column not in (sample.extra or ()):
                raise InputError(
                    f"{batch.name(index)}: its extra has no {column!r}, which the algorithm needs"
                )
    if algorithm.correction != "none":
        for index in batch.trained:
            if batch[index].rollout_log_probs is None:
                raise InputError(
                    f"{batch.name(index)}: there are no rollout_log_probs, which "
                    "algorithm.correction needs"
                )


def _check_pairs(batch: TokenBatch) -> None:
    rule = "the samples must be pairs, each a chosen one and then a rejected one"
    if len(batch) % 2:
        raise InputError(f"{rule}, and there are {len(batch):,}")
    for index in range(1, len(batch), 2):
        chosen, rejected = batch[index - 1], batch[index]
        if chosen.group_index != rejected.group_index or chosen.reward < rejected.reward:
            raise InputError(
                f"{batch.name(index)}: {rule}, and this has another group_index than the one "
                "before it, or a higher reward"
            )
    if masked := set(range(len(batch))) - set(batch.trained):
        raise InputError(f"{batch.name(min(masked))}: a side of a pair needs a token to train on")
