"""Supervised fine-tuning: the negative log-probability of the given tokens."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from rl_megatron import Algorithm, BaseAlgorithm, Needs

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron import Outputs, Update


class SFT(BaseAlgorithm):
    """Trains the policy to write the assistant's turns of a file's conversations."""

    class Settings:
        average: str = "token"

    unused: tuple[str, ...] = (
        *("advantage", "whiten", "gamma", "kl_coef", "kl_in_reward"),
        *("loss", "dual_clip", "entropy_coef", "correction"),
    )

    @classmethod
    def needs(cls, settings: Algorithm) -> Needs:
        return Needs(data="demonstrations", rewards=False)

    def update(self, update: Update) -> None:
        for mini_batch in update.mini_batches():
            update.optimize(self.policy, mini_batch, functools.partial(_loss, mini_batch.weights))


def _loss(weights: Tensor, tokens: Outputs) -> dict[str, Tensor]:
    return {"loss": -tokens.scores * weights[tokens.places], "entropy": tokens.entropy}
