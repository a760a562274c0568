"""One update as an algorithm sees it: the batch, and timed and logged ways to train on it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rl_megatron._algorithm.learner import Learner
from rl_megatron._algorithm.losses import Advantages, CustomLoss, PolicyLoss
from rl_megatron._algorithm.rollouts import Rollouts, sum_in_order
from rl_megatron._algorithm.update_log import UpdateLog
from rl_megatron._batch.token_batch import TokenBatch, accept
from rl_megatron._config.algorithm import needs_of
from rl_megatron._data.sample import Sample
from rl_megatron._errors import InputError, RunError
from rl_megatron._learner.group_loss import GroupLoss
from rl_megatron._learner.learner import PassResult, network_of, trained_network_of
from rl_megatron._learner.token_loss import Loss, SampleTerms
from rl_ppo_fused import kl_estimate


@dataclass(frozen=True)
class MiniBatch:
    """The data of one optimizer step.

    Attributes:
        samples: The whole batch, of which a `Learner` computes only those at `indices`. So
            columns and `places` mean the same in every mini-batch.
        weights: The column whose weighted sum is the mean that `algorithm.average` asks for.
    """

    samples: Sequence[Sample]
    indices: Sequence[int]
    weights: Tensor


class Update:
    """A step's batch, and the means to train on it. An algorithm's `update` is given one.

    A *column* is a tensor with a value for each response token, sample after sample. Every rank has
    the whole batch and whole columns, so what is computed from them cannot depend on the layout.

    Attributes:
        samples: The whole batch, with its per-token fields in NumPy arrays.
        step: The number of updates before this one.
    """

    def __init__(
        self,
        rollouts: Rollouts,
        step: int,
        seed: str,
        policy: Learner,
        frozen: Mapping[str, Learner],
        custom_loss: CustomLoss | None,
        log: UpdateLog,
    ) -> None:
        self.samples: Sequence[Sample] = rollouts.batch
        self.step = step
        self._rollouts = rollouts
        self._batch = rollouts.batch
        self._policy = policy
        self._frozen = frozen
        self._custom_loss = custom_loss
        self._log = log
        network = network_of(policy)
        self._settings = network.config.algorithm
        self._device = network.ranks.device
        self._order = rollouts.mini_batches(self._settings, seed)
        self._old: Tensor | None = None  # all old log-probabilities, if they were needed early
        self._reference_scores: Tensor | None = None

    def score(self, learner: Learner, samples: Sequence[Sample] | None = None) -> Tensor:
        """`learner.forward` of the batch, or of other samples, timed as `score_seconds`.

        A frozen model that gives a log-probability that is not finite stops the run.
        """
        with self._log.timing("score_seconds"):
            batch = self._batch if samples is None else accept(samples, network_of(learner).spec)
            column = learner.forward(batch)
        for role, frozen in self._frozen.items():
            if learner is frozen:
                batch.check_finite(column, f"the {role}")
        return column

    def sample_scores(
        self, learner: Learner, samples: Sequence[Sample] | None = None, *, cache: bool = False
    ) -> Tensor:
        """`learner.sample_scores` of the batch or of other samples, timed and checked as above."""
        with self._log.timing("score_seconds"):
            scores = learner.sample_scores(self._batch if samples is None else samples, cache=cache)
        for role, frozen in self._frozen.items():
            if learner is frozen and not scores.isfinite().all():
                raise RunError(f"the {role} gives a sample a score that is not finite")
        return scores

    def mean(self, column: Tensor) -> float:
        """A column's mean over the trained tokens, with the same bits at any number of threads."""
        total = sum_in_order(self._batch.masked(column).numpy())
        return total / max(1, self._batch.trained_tokens)

    def advantages(self, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The columns of advantages and of returns, from the rewards, as the settings ask.

        `values` are the critic's, for GAE, and the returns are its targets. Without a critic they
        are empty. With `kl_in_reward`, the rewards pay for the KL term first.
        """
        settings = self._settings
        penalties = None
        if settings.has_critic != (values is not None):
            raise InputError('Update.advantages takes values if and only if advantage = "gae"')
        if (
            settings.kl_coef
            and settings.kl_in_reward
            and (reference := self._reference()) is not None
        ):
            # The penalty needs every old log-probability now, so `train_policy` reuses these.
            self._old = self.score(self._policy)
            kl = kl_estimate(self._old, reference, settings.kl_estimator)
            penalties = settings.kl_coef * kl
        advantages, returns = self._rollouts.advantages(settings, values, penalties)
        self._log.advantages = advantages  # the policy may not be trained in this update
        returns = torch.zeros(0) if returns is None else returns
        return advantages.to(self._device), returns.to(self._device)

    def mini_batches(self) -> Iterator[MiniBatch]:
        """One for each optimizer step of all `epochs`, shuffled by the run's seed."""
        for indices in self._order:
            weights = self._rollouts.token_weights(self._settings, indices).to(self._device)
            yield MiniBatch(self._batch.only(indices), indices, weights)

    def optimize(
        self,
        learner: Learner,
        mini_batch: MiniBatch,
        loss: Loss,
        *,
        sample_terms: SampleTerms | None = None,
        lr: float | None = None,
    ) -> Tensor:
        """Make one optimizer step, and return the column of scores from before it.

        The arguments are those of `Learner.forward_backward` and `optimizer_step`. What `loss`
        reports beside the loss is logged as a mean over the trained tokens.
        """
        network = network_of(learner)
        log = self._log
        batch: TokenBatch = accept(mini_batch.samples, network.spec)
        if not batch.trained:  # Adam's momentum and the weight decay would still move the weights
            log.report_no_step(network)
            return batch.new_column().to(self._device)
        with log.timing("gradient_seconds"):
            result = learner.forward_backward(batch, loss, sample_terms=sample_terms)
        self._step(learner, result, lr)
        others = {name: total for name, total in result.sums.items() if name != "loss"}
        log.report({name: total / batch.trained_tokens for name, total in others.items()})
        if not network.is_critic:
            log.report(result.plan)
        return result.scores

    def train_groups(
        self,
        learner: Learner,
        loss: GroupLoss,
        *,
        before_step: Callable[[Sequence[int]], object] | None = None,
    ) -> Tensor:
        """Train on every mini-batch, with the mean of a loss over its pairs or whole samples.

        Returns each sample's score from before the first optimizer step that it was in.

        Args:
            loss: As for `Learner.forward_backward_groups`. A group is a pair if the algorithm
                needs pairs, and otherwise one sample.
            before_step: Called with the indices of each mini-batch, before its pass.
        """
        size = 2 if needs_of(self._settings).data == "pairs" else 1
        scores = torch.zeros(len(self._batch), dtype=torch.float64, device="cpu")
        for number, indices in enumerate(self._order):
            if set(indices).isdisjoint(self._batch.trained):
                continue
            if before_step is not None:
                before_step(indices)
            groups = [indices[at : at + size] for at in range(0, len(indices), size)]
            share = functools.partial(_divided, loss, len(groups))
            with self._log.timing("gradient_seconds"):
                result = learner.forward_backward_groups(self._batch, groups, share)
            self._step(learner, result, None)
            self._log.report(result.plan)
            if number < self._settings.mini_batches:  # the first epoch
                scores += result.scores
        return scores

    def _step(self, learner: Learner, result: PassResult, lr: float | None) -> None:
        """Apply the gradient of a pass, and log both."""
        network = trained_network_of(learner)
        with self._log.timing("optimizer_seconds"):
            norm = learner.optimizer_step(lr=lr)
        self._log.report_step(network, result.sums["loss"], norm, network.optimizer.lr)

    def train_policy(
        self,
        advantages: Tensor | Advantages,
        *,
        after_step: Callable[[MiniBatch], object] | None = None,
    ) -> Tensor:
        """Train the policy on every mini-batch, and return its log-probabilities from before.

        The loss is that of the settings, with their off-policy correction, KL and entropy terms.

        Args:
            advantages: A column, or a function from some tokens' places and old log-probabilities
                to their advantages.
            after_step: Called after each optimizer step, as to train a critic.
        """
        batch = self._batch
        settings = self._settings
        if isinstance(advantages, Tensor):
            if advantages.shape != batch.lengths.loss_mask.shape:
                raise InputError(
                    f"advantages must be a column of {len(batch.lengths.loss_mask):,} values, one "
                    f"for each response token, and has the shape {list(advantages.shape)}"
                )
            advantages = advantages.to(self._device, torch.float32)
        # The first training pass runs on the weights that enter the update, so it gives its own
        # samples' old log-probabilities. Only the other samples need a pass for that.
        old = self._old
        if old is None:
            old = self.score(self._policy, batch.only(set(batch.trained) - set(self._order[0])))
        reference = self._reference() if settings.kl_coef else None
        sampled = batch.sampler_log_probs()
        sampled = None if sampled is None else sampled.to(self._device)
        for number, mini_batch in enumerate(self.mini_batches()):
            # In the first mini-batch the old policy is the present one, and its pass fills `old`.
            known_old = old if number else None
            loss = PolicyLoss(
                settings,
                self._custom_loss,
                mini_batch.weights,
                functools.partial(_look_up, advantages),
                old=known_old,
                reference=known_old if reference is None else reference,
                sampled=sampled,
            )
            scores = self.optimize(self._policy, mini_batch, loss, sample_terms=loss.sample_terms)
            if number == 0 and self._old is None:
                old += scores
            if after_step is not None:
                after_step(mini_batch)
        if not isinstance(advantages, Tensor):
            advantages = advantages(torch.arange(len(old), device=self._device), old)
        self._log.advantages = advantages
        if sampled is not None:
            self._log.report_gap(batch, sampled, old)
        self._old = None
        return old

    def _reference(self) -> Tensor | None:
        """The reference's log-probabilities, or `None` while they are the policy's old ones."""
        reference = self._frozen["reference"]
        is_own = network_of(reference).spec is network_of(self._policy).spec
        if is_own and not self._policy.steps:
            return None
        if self._reference_scores is None:
            self._reference_scores = self.score(reference)
        return self._reference_scores


def _divided(loss: GroupLoss, count: int, scores: Tensor, group: Sequence[int]) -> Tensor:
    return loss(scores, group) / count


def _look_up(advantages: Tensor | Advantages, places: Tensor, old: Tensor) -> Tensor:
    return advantages[places] if isinstance(advantages, Tensor) else advantages(places, old)
