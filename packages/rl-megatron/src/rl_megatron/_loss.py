"""The losses of the policy and the critic on one micro-batch, and what they log."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

import rl_ppo_fused as ppo
from rl_detcollective import ExactSum
from rl_megatron._errors import InputError
from rl_megatron._micro_batch import MicroBatch
from rl_megatron._network import Network

T = TypeVar("T")

TOKEN_MEANS = ("entropy", "kl", "clip_fraction", "reference_kl")


@dataclass(frozen=True)
class LossInputs:
    """Some trained tokens, from any samples. Each field has one float32 value per token.

    Only `log_probs` and `entropy` have gradients. `reference_log_probs` is `None` without a KL
    term, and `rollout_log_probs` unless every sample has them.
    """

    log_probs: Tensor
    entropy: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    reference_log_probs: Tensor | None
    rollout_log_probs: Tensor | None


CustomLoss = Callable[[LossInputs], Tensor]


@dataclass(frozen=True)
class Targets:
    """Columns for one optimizer step. `None` stands for "what the training pass will compute"."""

    weights: Tensor
    advantages: Tensor
    old_log_probs: Tensor | None
    reference_log_probs: Tensor | None
    rollout_log_probs: Tensor | None


class PolicyLoss:
    """A `Head`. It adds the loss and `TOKEN_MEANS` to `totals`, and fills in `log_probs`."""

    def __init__(self, policy: Network, targets: Targets, custom: CustomLoss | None) -> None:
        self._policy, self._targets, self._custom = policy, targets, custom
        self._algorithm, self._ranks = policy.config.algorithm, policy.ranks
        self.totals = ExactSum(1 + len(TOKEN_MEANS), policy.ranks.device)
        self.log_probs = torch.zeros_like(targets.weights)

    def __call__(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        arguments: dict[str, Any] = self._policy.head_arguments(batch) | {"entropy": True}
        algorithm, targets = self._algorithm, self._targets
        drifted = algorithm.loss == "gspo" and targets.old_log_probs is not None
        by_sequence = algorithm.correction != "none" and algorithm.correction_level == "sequence"
        if not (drifted or by_sequence):

            def tile(rows: slice, log_probs: Tensor, entropy: Tensor | None) -> Tensor:
                return self._token_losses(batch.places[rows], log_probs, entropy, None, None)

            return ppo.linear_loss(hidden, loss_fn=tile, grad_scale=1.0, **arguments).loss

        # A token's loss depends on its whole sample, so all log-probabilities come first.
        scores = ppo.linear_log_probs(hidden, **arguments)
        new = scores.log_probs.detach()
        old = _at(targets.old_log_probs, batch.places, new)
        sampled = _at(targets.rollout_log_probs, batch.places, old)
        exact = self._policy.config.exact
        across: dict[str, Any] = {"group": self._ranks.cp, "per_token": True, "exact": exact}
        drift = batch.packed.sample_means(new - old, **across)
        gap = batch.packed.sample_sums(old - sampled, **across) if by_sequence else None
        total = scores.log_probs[:0].sum()  # keeps a rank with no tokens in the backward pass
        for rows in itertools.starmap(slice, itertools.pairwise(batch.trained_bounds)):
            log_probs, entropy = (values[rows] for values in scores if values is not None)
            losses = self._token_losses(
                batch.places[rows], log_probs, entropy, drift[rows], _at(gap, rows, None)
            )
            total = total + losses.sum()
        return total

    def _token_losses(
        self,
        places: Tensor,
        log_probs: Tensor,
        entropy: Tensor | None,
        drift: Tensor | None,
        gap: Tensor | None,
    ) -> Tensor:
        """`drift` is a sample's mean of new minus old, and `gap` its sum of old minus sampled."""
        algorithm, targets, new = self._algorithm, self._targets, log_probs.detach()
        reference = _at(targets.reference_log_probs, places, new) if algorithm.kl_coef else None
        inputs = LossInputs(
            log_probs,
            torch.zeros_like(new) if entropy is None else entropy,
            _at(targets.old_log_probs, places, new),
            targets.advantages[places],
            reference,
            _at(targets.rollout_log_probs, places, None),
        )
        losses, clipped = self._objective(inputs, torch.zeros_like(new) if drift is None else drift)
        if algorithm.correction != "none" and inputs.rollout_log_probs is not None:
            losses = losses * ppo.importance_weights(
                inputs.old_log_probs - inputs.rollout_log_probs if gap is None else gap,
                mode=algorithm.correction,
                low=algorithm.correction_low,
                high=algorithm.correction_high,
            )
        reference_kl = torch.zeros_like(new)
        if reference is not None:
            reference_kl = ppo.kl_estimate(log_probs, reference, algorithm.kl_estimator)
            losses = losses + algorithm.kl_coef * reference_kl
        if algorithm.entropy_coef:
            losses = losses - algorithm.entropy_coef * inputs.entropy
        losses = losses * targets.weights[places]
        if self._ranks.holds_results:
            kl = ppo.kl_estimate(inputs.old_log_probs, new)
            logged = [losses, inputs.entropy, kl, clipped.float(), reference_kl]
            self.totals.add_stacked(torch.stack(logged, 1))
            self.log_probs[places] = new
        return losses

    def _objective(self, inputs: LossInputs, drift: Tensor) -> ppo.TokenLoss:
        algorithm, log_probs = self._algorithm, inputs.log_probs
        if self._custom is not None:
            losses = self._custom(inputs)
            if not isinstance(losses, Tensor) or losses.shape != log_probs.shape:
                found = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
                raise InputError(
                    f"the custom loss must return one value per token, {list(log_probs.shape)}, "
                    f"and returned {found}"
                )
            return ppo.TokenLoss(losses, torch.zeros_like(losses, dtype=torch.bool))
        clip = {"clip_low": algorithm.clip_low, "clip_high": algorithm.clip_high}
        if algorithm.loss == "gspo":
            return ppo.gspo_loss(log_probs, drift, inputs.advantages, **clip)
        if algorithm.loss == "cispo":
            return ppo.cispo_loss(log_probs, inputs.old_log_probs, inputs.advantages, **clip)
        return ppo.ppo_loss(
            log_probs,
            inputs.old_log_probs,
            inputs.advantages,
            dual_clip=algorithm.dual_clip,
            **clip,
        )


class ValueLoss:
    """A `Head` for the critic. It adds its loss to `totals`."""

    def __init__(self, critic: Network, weights: Tensor, old: Tensor, returns: Tensor) -> None:
        self._critic, self._columns = critic, (weights, old, returns)
        self.totals = ExactSum((), critic.ranks.device)

    def __call__(self, batch: MicroBatch, values: Tensor) -> Tensor:
        weights, old, returns = (column[batch.places] for column in self._columns)
        clip = self._critic.config.algorithm.value_clip
        losses = ppo.value_loss(values.flatten(), old, returns, clip=clip).loss * weights
        if self._critic.ranks.holds_results:
            self.totals.add_stacked(losses)
        return losses.sum()


def _at(column: Tensor | None, rows: Tensor | slice, default: T) -> Tensor | T:
    return default if column is None else column[rows]
