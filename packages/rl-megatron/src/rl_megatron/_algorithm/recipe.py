"""What every algorithm is to the `Trainer`, and the parts that they share."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from torch import Tensor

from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._config.optimizer import rate
from rl_megatron._learner.learner import Learner, network_of
from rl_megatron._learner.token_loss import Loss, SampleTerms

Metrics = dict[str, float]

_PHASES = ("score_seconds", "gradient_seconds", "optimizer_seconds")
# What is logged for an update that has no trained token.
_NO_POLICY_STEP = {
    "entropy": 0.0,
    "kl": 0.0,
    "clip_fraction": 0.0,
    "balance": 1.0,
    "tokens_saved": 0.0,
}
_NO_CRITIC_STEP = {"value_loss": 0.0, "critic_grad_norm": 0.0, "critic_lr": 0.0}


class Recipe(Protocol):
    def update(self, batch: TokenBatch, work: "Update") -> Metrics:
        """Train through `work`, and return the metrics that only this algorithm has."""


class Update:
    """One update's passes and optimizer steps, which it times and takes the metrics of.

    Attributes:
        step: The number of updates before this one.
        seed: For the order of the mini-batches.
        seconds: This rank's time in each phase.
    """

    def __init__(self, step: int, seed: str) -> None:
        self.step, self.seed = step, seed
        self.advantages: Tensor | None = None
        self.seconds = dict.fromkeys(_PHASES, 0.0)
        self._reported: dict[str, list[float]] = defaultdict(list)
        self._defaults, self._skipped = dict.fromkeys(("loss", "grad_norm", "lr"), 0.0), 0

    def score(self, learner: Learner, batch: TokenBatch) -> Tensor:
        with self._timed("score_seconds"):
            return learner.forward(batch)

    def optimize(
        self, learner: Learner, part: TokenBatch, loss: Loss, terms: SampleTerms | None = None
    ) -> Tensor:
        """One optimizer step, and the scores from before it. It takes no step on no token.

        What `loss` reports beside the loss is logged as a mean over the trained tokens.
        """
        network = network_of(learner)
        if not part.trained:  # Adam's momentum and the weight decay would still move the weights
            self._defaults |= _NO_CRITIC_STEP if network.is_critic else _NO_POLICY_STEP
            return part.new_column().to(network.ranks.device)
        with self._timed("gradient_seconds"):
            result = learner.forward_backward(part, loss, sample_terms=terms)
        with self._timed("optimizer_seconds"):
            norm = learner.optimizer_step()
        self._skipped += not math.isfinite(norm)
        settings, sums = network.config.optimizer, dict(result.sums)
        share = rate(settings, learner.steps) if math.isfinite(norm) else 0.0
        if network.is_critic:
            report = {"value_loss": sums["loss"], "critic_grad_norm": norm}
            report["critic_lr"] = settings.critic_lr * share
        else:
            report = {"loss": sums.pop("loss"), "grad_norm": norm, "lr": settings.lr * share}
            report |= {name: total / part.trained_tokens for name, total in sums.items()}
            report |= result.plan
        for name, value in report.items():
            self._reported[name].append(value)
        return result.scores

    def metrics(self) -> Metrics:
        """Means over the optimizer steps. A policy that took none has a loss and a rate of 0."""
        means = {name: sum(values) / len(values) for name, values in self._reported.items()}
        return self._defaults | means | {"skipped": self._skipped}

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started
