"""Direct preference optimisation, and its variants IPO and SimPO."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from rl_megatron import BaseAlgorithm, InputError, Needs, Sample
from rl_megatron.algorithms.sft import SFT

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron import Update


class DPO(BaseAlgorithm):
    """Raises the odds of each pair's chosen answer over its rejected one, from the reference's."""

    class Settings:
        beta: Annotated[float, Field(gt=0)] = 0.1
        variant: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
        simpo_gamma: Annotated[float, Field(ge=0)] = 0.5

    settings: Any
    unused = (*SFT.unused, "average")

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        if settings.variant == "simpo":
            return Needs(data="pairs", rewards=False)
        if settings.simpo_gamma != cls.Settings.simpo_gamma:
            raise InputError(f'simpo_gamma belongs to variant = "simpo", not {settings.variant!r}')
        return Needs(data="pairs", rewards=False, frozen=("reference",))

    def update(self, update: Update) -> dict[str, float]:
        lengths = self._lengths(update.samples)
        # SimPO has no reference, which is the same as one of zeros.
        reference = lengths * 0
        if "reference" in self.frozen:
            reference = update.sample_scores(self.frozen["reference"], cache=True)

        def loss(log_probs: Tensor, pair: Sequence[int]) -> Tensor:
            return self._losses((log_probs - reference[pair]) / lengths[pair])

        log_probs = update.train_groups(self.policy, loss)
        return self._metrics(log_probs, (log_probs - reference) / lengths)

    def evaluate(self, samples: Sequence[Sample]) -> dict[str, float]:
        log_probs = ratios = self.policy.sample_scores(samples)
        if "reference" in self.frozen:
            ratios = log_probs - self.frozen["reference"].sample_scores(samples, cache=True)
        ratios = ratios / self._lengths(samples)
        return {"loss": fmean(self._losses(ratios).tolist())} | self._metrics(log_probs, ratios)

    @staticmethod
    def accuracy(margins: Tensor) -> float:
        """The share of them that are above 0. A tie counts as half."""
        return fmean(((margins.sign() + 1) / 2).tolist())

    def _lengths(self, samples: Sequence[Sample]) -> Tensor:
        """What each log-ratio is divided by: IPO and SimPO take it per token."""
        import torch

        is_per_token = self.settings.variant != "sigmoid"
        counts = [sample.trained_tokens if is_per_token else 1 for sample in samples]
        return torch.tensor(counts, dtype=torch.float64, device="cpu")

    def _losses(self, ratios: Tensor) -> Tensor:
        from rl_ppo_fused import dpo_loss, ipo_loss, simpo_loss

        settings = self.settings
        chosen, rejected = ratios[0::2], ratios[1::2]
        if settings.variant == "simpo":
            return simpo_loss(chosen, rejected, beta=settings.beta, gamma=settings.simpo_gamma)
        loss = ipo_loss if settings.variant == "ipo" else dpo_loss
        return loss(chosen, rejected, beta=settings.beta)

    def _metrics(self, log_probs: Tensor, ratios: Tensor) -> dict[str, float]:
        margins = self.settings.beta * (ratios[0::2] - ratios[1::2])
        return {
            "accuracy": self.accuracy(margins),
            "margin": fmean(margins.tolist()),
            "chosen_log_prob": fmean(log_probs[0::2].tolist()),
            "rejected_log_prob": fmean(log_probs[1::2].tolist()),
        }
