"""The `[optimizer]` table, and the learning rate's schedule."""

import math
from typing import Literal

from pydantic import model_validator

from rl_megatron._config import portable
from rl_megatron._config.section import (
    Count,
    Decay,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Whole,
)


class Optimizer(Section):
    """Adam with decoupled weight decay. A `max_grad_norm` of 0 switches clipping off."""

    lr: NonNegative = 1e-6
    critic_lr: NonNegative = 1e-5
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative = 1.0
    warmup_steps: Whole = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    # Never taken from the run's `steps`, which a resume may raise and a `Trainer` does not have.
    decay_steps: Count | None = None
    min_lr_ratio: Fraction = 0.0
    max_skipped: Count = 5

    @model_validator(mode="after")
    def _decay_has_a_length(self) -> "Optimizer":
        if self.decay != "none" and self.decay_steps is None:
            raise ValueError(
                f"decay = {self.decay!r} needs decay_steps: the number of optimizer steps, after "
                "the warm-up, over which the rate falls"
            )
        return self


def rate(settings: Optimizer, steps: int) -> float:
    """The share of the full learning rate that optimizer step number `steps` uses, from 1 on."""
    if steps <= settings.warmup_steps:
        return steps / max(1, settings.warmup_steps)
    if settings.decay == "none" or settings.decay_steps is None:
        return 1.0
    done = min(1.0, (steps - 1 - settings.warmup_steps) / settings.decay_steps)
    left = 1 - done if settings.decay == "linear" else (1 + portable.cos(math.pi * done)) / 2
    return settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left
