"""On-policy distillation: a token's advantage is how much likelier a teacher finds it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_megatron import Algorithm, BaseAlgorithm, Needs

if TYPE_CHECKING:
    from rl_megatron import Update


class Distill(BaseAlgorithm):
    """Moves the policy towards `teacher_model`, on the policy's own answers."""

    class Settings:
        average: str = "token"

    unused = ("advantage", "whiten", "gamma", "kl_coef", "kl_in_reward")

    @classmethod
    def needs(cls, settings: Algorithm) -> Needs:
        return Needs(rewards=False, frozen=("teacher",))

    def update(self, update: Update) -> dict[str, float]:
        taught = update.score(self.frozen["teacher"])
        old = update.train_policy(lambda places, old: taught[places] - old)
        return {"teacher_kl": update.mean(old - taught)}
