"""A Bradley-Terry reward model: one score for a whole conversation, learnt from pairs."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from rl_megatron import Algorithm, BaseAlgorithm, Needs, Sample
from rl_megatron.algorithms.dpo import DPO

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron import Update


class RewardModel(BaseAlgorithm):
    """Trains the model, as a sequence classifier, to score each pair's chosen side higher."""

    unused = DPO.unused

    @classmethod
    def needs(cls, settings: Algorithm) -> Needs:
        return Needs(data="pairs", rewards=False, scorer=True)

    def update(self, update: Update) -> dict[str, float]:
        return _metrics(update.train_groups(self.policy, lambda scores, _: _losses(scores)))

    def evaluate(self, samples: Sequence[Sample]) -> dict[str, float]:
        scores = self.policy.sample_scores(samples)
        return {"loss": fmean(_losses(scores).tolist())} | _metrics(scores)


def _losses(scores: Tensor) -> Tensor:
    from rl_ppo_fused import bradley_terry_loss

    return bradley_terry_loss(scores[0::2], scores[1::2])


def _metrics(scores: Tensor) -> dict[str, float]:
    margins = scores[0::2] - scores[1::2]
    return {
        "accuracy": DPO.accuracy(margins),
        "margin": fmean(margins.tolist()),
        "chosen_score": fmean(scores[0::2].tolist()),
        "rejected_score": fmean(scores[1::2].tolist()),
    }
