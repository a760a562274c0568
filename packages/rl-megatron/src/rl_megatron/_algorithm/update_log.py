"""The metrics and the times of one update."""

import functools
import math
import operator
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._learner.network import Network

_PHASES = ("score_seconds", "gradient_seconds", "optimizer_seconds")
_NO_POLICY_STEP = {
    "entropy": 0.0,
    "kl": 0.0,
    "clip_fraction": 0.0,
    "balance": 1.0,
    "tokens_saved": 0.0,
}
_NO_CRITIC_STEP = {"value_loss": 0.0, "critic_grad_norm": 0.0, "critic_lr": 0.0}


class UpdateLog:
    """What an `Update` records for the `Trainer`.

    Attributes:
        seconds: This rank's time in each phase.
        advantages: The column that the policy was trained on, if any.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(_PHASES, 0.0)
        self._defaults = dict.fromkeys(("loss", "grad_norm", "lr"), 0.0)
        self._skipped = 0
        self.advantages: Tensor | None = None
        self._reported: dict[str, list[float]] = defaultdict(list)

    def report(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._reported[name].append(value)

    def report_step(self, network: Network, loss: float, norm: float, lr: float) -> None:
        """An optimizer step. One whose norm is not finite was skipped, and so had no rate."""
        if not math.isfinite(norm):
            self._skipped += 1
            lr = 0.0
        if network.is_critic:
            self.report({"value_loss": loss, "critic_grad_norm": norm, "critic_lr": lr})
        else:
            self.report({"loss": loss, "grad_norm": norm, "lr": lr})

    def report_gap(self, batch: TokenBatch, sampled: Tensor, old: Tensor) -> None:
        """How far the sampler's log-probabilities are from the policy's before the update."""
        if batch.trained:
            gaps = batch.masked(sampled.to(old.device) - old).abs()
            self.report({"sampler_gap": gaps.max().item()})

    def report_no_step(self, network: Network) -> None:
        """A mini-batch with no trained token, so that the update's row still has every column."""
        self._defaults |= _NO_CRITIC_STEP if network.is_critic else _NO_POLICY_STEP

    def metrics(self) -> dict[str, float]:
        """Means over the optimizer steps. A policy that took none has a loss and a rate of 0."""
        # Not `sum`, which rounds otherwise from Python 3.12 on.
        means = {
            name: functools.reduce(operator.add, values) / len(values)
            for name, values in self._reported.items()
        }
        return self._defaults | means | {"skipped": self._skipped}

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started
