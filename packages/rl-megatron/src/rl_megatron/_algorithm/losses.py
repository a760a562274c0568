"""The policy's token loss, and what it logs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

import rl_ppo_fused as ppo
from rl_megatron._batch.token_info import TokenInfo
from rl_megatron._config import Algorithm
from rl_megatron._errors import InputError
from rl_megatron._learner.token_loss import Outputs, SampleTerms, named_losses

T = TypeVar("T")


@dataclass(frozen=True)
class LossInputs(TokenInfo):
    """What a custom policy loss gets: some trained tokens, from any samples.

    Each field has one float32 value per token. Only `log_probs` and `entropy` have gradients.
    `reference_log_probs` is `None` without a KL term, and `rollout_log_probs` unless every sample
    has them. It also has each token's `ids`, `positions` and `samples`, and `extra(name)`.
    """

    log_probs: Tensor
    entropy: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    reference_log_probs: Tensor | None
    rollout_log_probs: Tensor | None


CustomLoss = Callable[[LossInputs], Tensor | Mapping[str, Tensor]]
# From some tokens' places and old log-probabilities to their advantages.
Advantages = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class PolicyLoss:
    """The loss of one optimizer step, and what it logs, from the columns of a whole batch.

    Where `old` or `reference` is `None`, that model is the policy as it stands.
    """

    algorithm: Algorithm
    custom: CustomLoss | None
    weights: Tensor
    advantages: Advantages
    old: Tensor | None
    reference: Tensor | None
    sampled: Tensor | None

    @property
    def sample_terms(self) -> SampleTerms | None:
        """Asked for only if needed, as sums over samples cost the head a fourth product."""
        drifted = self.algorithm.loss == "gspo" and self.old is not None
        return self._drift_gap_and_count if drifted or self._corrects_sequences else None

    def __call__(self, outputs: Outputs) -> dict[str, Tensor]:
        algorithm = self.algorithm
        places = outputs.places
        new = outputs.scores.detach()
        old = _at(self.old, places, new)
        inputs = LossInputs(
            outputs.scores,
            outputs.entropy,
            old,
            self.advantages(places, old),
            _at(self.reference, places, new) if algorithm.kl_coef else None,
            _at(self.sampled, places, None),
            places=places,
            batch=outputs.batch,
        )
        # Each token has its whole sample's sums of `_drift_gap_and_count`, from all ranks.
        sums = outputs.sample_sums
        drift = torch.zeros_like(new) if sums is None else sums[:, 0] / sums[:, 2]
        reported: dict[str, Tensor] = {}
        if self.custom is None:
            losses, clipped = self._objective(inputs, drift)
        else:
            reported = named_losses(self.custom(inputs), new, "the custom loss")
            losses = reported.pop("loss")
            clipped = torch.zeros_like(new, dtype=torch.bool)
        logged = {
            "entropy": inputs.entropy,
            "kl": ppo.kl_estimate(old, new),
            "clip_fraction": clipped,
            "zero_advantages": inputs.advantages == 0,
        }
        # Off-policy correction: the sampler's weights or arithmetic were not the old policy's.
        if algorithm.correction != "none" and inputs.rollout_log_probs is not None:
            gap = old - inputs.rollout_log_probs
            corrections = ppo.importance_weights(
                sums[:, 1] if sums is not None and self._corrects_sequences else gap,
                mode=algorithm.correction,
                low=algorithm.correction_low,
                high=algorithm.correction_high,
            )
            losses = losses * corrections
            logged["masked_by_correction"] = corrections == 0
        if (reference := inputs.reference_log_probs) is not None:
            kl = ppo.kl_estimate(inputs.log_probs, reference, algorithm.kl_estimator)
            logged["reference_kl"] = kl
            if not algorithm.kl_in_reward:
                losses = losses + algorithm.kl_coef * kl
        if algorithm.entropy_coef:
            losses = losses - algorithm.entropy_coef * inputs.entropy
        if taken := sorted(reported.keys() & logged.keys()):
            raise InputError(f"the custom loss reports {taken[0]!r}, which is logged already")
        return {"loss": losses * self.weights[places]} | logged | reported

    @property
    def _corrects_sequences(self) -> bool:
        return self.algorithm.correction != "none" and self.algorithm.correction_level == "sequence"

    def _drift_gap_and_count(self, outputs: Outputs) -> Tensor:
        new = outputs.scores
        old = _at(self.old, outputs.places, new)
        sampled = _at(self.sampled, outputs.places, old)
        return torch.stack([new - old, old - sampled, torch.ones_like(new)], 1)

    def _objective(self, inputs: LossInputs, drift: Tensor) -> ppo.TokenLoss:
        """`drift` is a sample's mean of new minus old log-probabilities."""
        algorithm = self.algorithm
        log_probs = inputs.log_probs
        clip = {"clip_low": algorithm.clip_low, "clip_high": algorithm.clip_high}
        if algorithm.loss == "gspo":
            return ppo.gspo_loss(log_probs, drift, inputs.advantages, **clip)
        if algorithm.loss == "cispo":
            return ppo.cispo_loss(log_probs, inputs.old_log_probs, inputs.advantages, **clip)
        if algorithm.loss == "sapo":
            return ppo.sapo_loss(
                log_probs,
                inputs.old_log_probs,
                inputs.advantages,
                tau_positive=algorithm.sapo_tau_positive,
                tau_negative=algorithm.sapo_tau_negative,
            )
        return ppo.ppo_loss(
            log_probs,
            inputs.old_log_probs,
            inputs.advantages,
            dual_clip=algorithm.dual_clip,
            **clip,
        )


def _at(column: Tensor | None, places: Tensor, default: T) -> Tensor | T:
    return default if column is None else column[places]
