"""PPO and its relatives, such as GRPO: they differ only in their settings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_megatron import BaseAlgorithm

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron import MiniBatch, Outputs, Update


class PPO(BaseAlgorithm):
    """Turns rewards into advantages, and trains the policy, and any critic, on them."""

    def update(self, update: Update) -> None:
        if self.critic is None:
            advantages, _ = update.advantages()
            update.train_policy(advantages)
            return

        from rl_ppo_fused import value_loss

        critic = self.critic
        values = update.score(critic)
        advantages, returns = update.advantages(values)

        def train_critic(mini_batch: MiniBatch) -> None:
            def loss(tokens: Outputs) -> Tensor:
                at = tokens.places
                clip = self.settings.value_clip
                errors = value_loss(tokens.scores, values[at], returns[at], clip=clip).loss
                return errors * mini_batch.weights[at]

            update.optimize(critic, mini_batch, loss)

        if update.step < self.settings.critic_warmup:
            for mini_batch in update.mini_batches():
                train_critic(mini_batch)
        else:
            # The critic follows on each mini-batch, so that the two share its packed tokens.
            update.train_policy(advantages, after_step=train_critic)
