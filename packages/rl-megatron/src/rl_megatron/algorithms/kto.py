"""Kahneman-Tversky optimisation, for answers that each have a yes or a no."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from rl_megatron import Algorithm, BaseAlgorithm, InputError, Needs, Sample
from rl_megatron.algorithms.dpo import DPO

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron import Learner, Update


class KTO(BaseAlgorithm):
    """Makes the answers with a yes likelier than the reference finds them, and the others less."""

    class Settings:
        beta: Annotated[float, Field(gt=0)] = 0.1
        desirable_weight: Annotated[float, Field(ge=0)] = 1.0
        undesirable_weight: Annotated[float, Field(ge=0)] = 1.0

    settings: Any
    unused = DPO.unused

    @classmethod
    def needs(cls, settings: Algorithm) -> Needs:
        return Needs(data="labelled", rewards=False, frozen=("reference",))

    def update(self, update: Update) -> dict[str, float]:
        samples = update.samples
        if len(samples) < 2 * self.settings.mini_batches:
            raise InputError(
                "kto takes its baseline from the other rows of a mini-batch, so each needs two; "
                "raise sampling.prompts_per_step"
            )
        reference = update.sample_scores(self.frozen["reference"], cache=True)
        labels = reference.new_tensor([sample.reward for sample in samples]) > 0
        baselines = []

        def set_baseline(indices: Sequence[int]) -> None:
            baselines.append(self._baseline([samples[at] for at in indices], update.sample_scores))

        def loss(log_probs: Tensor, row: Sequence[int]) -> Tensor:
            return self._losses(log_probs - reference[row], labels[row], baselines[-1])

        log_probs = update.train_groups(self.policy, loss, before_step=set_baseline)
        return self._metrics(log_probs, log_probs - reference, labels, fmean(baselines))

    def evaluate(self, samples: Sequence[Sample]) -> dict[str, float]:
        def score(learner: Learner, some: Sequence[Sample]) -> Tensor:
            return learner.sample_scores(some, cache=learner is not self.policy)

        log_probs = score(self.policy, samples)
        ratios = log_probs - score(self.frozen["reference"], samples)
        labels = ratios.new_tensor([sample.reward for sample in samples]) > 0
        baseline = self._baseline(samples, score)
        loss = fmean(self._losses(ratios, labels, baseline).tolist())
        return {"loss": loss} | self._metrics(log_probs, ratios, labels, baseline)

    def _baseline(self, samples: Sequence[Sample], score: Callable[..., Tensor]) -> float:
        """How far the policy has moved on answers that do not belong to their prompts."""
        room = min(self.policy.context_length, self.frozen["reference"].context_length)
        swap = functools.partial(_with_answer_of, room=room)
        # Each prompt gets the answer of the row before it.
        swapped = list(map(swap, samples, [samples[-1], *samples]))
        ratios = score(self.policy, swapped) - score(self.frozen["reference"], swapped)
        return max(0.0, fmean(ratios.tolist()))

    def _losses(self, ratios: Tensor, labels: Tensor, baseline: float) -> Tensor:
        from rl_ppo_fused import kto_loss

        return kto_loss(
            ratios,
            labels,
            baseline,
            beta=self.settings.beta,
            desirable_weight=self.settings.desirable_weight,
            undesirable_weight=self.settings.undesirable_weight,
        )

    def _metrics(
        self, log_probs: Tensor, ratios: Tensor, labels: Tensor, baseline: float
    ) -> dict[str, float]:
        """A batch that lacks a yes or a no has no figure for that side, and no margin."""
        gains = ratios.where(labels, -ratios)
        metrics = {"accuracy": DPO.accuracy(gains), "kl_baseline": baseline}
        for name, side in (("chosen", labels), ("rejected", ~labels)):
            if side.any():
                metrics[f"{name}_log_prob"] = fmean(log_probs[side].tolist())
        if labels.any() and not labels.all():
            gap = fmean(ratios[labels].tolist()) - fmean(ratios[~labels].tolist())
            metrics["margin"] = self.settings.beta * gap
        return metrics


def _with_answer_of(sample: Sample, other: Sample, room: int) -> Sample:
    """The first one's prompt, and as much of the other's answer as the context has room for."""
    prompt = sample.tokens[: len(sample.tokens) - sample.response_length]
    answer = other.tokens[len(other.tokens) - other.response_length :][: room - len(prompt)]
    mask = None if other.loss_mask is None else other.loss_mask[: len(answer)]
    return Sample.unscored([*map(int, prompt), *map(int, answer)], len(answer), mask, sample.images)
