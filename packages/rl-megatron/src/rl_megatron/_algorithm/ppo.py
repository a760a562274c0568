"""PPO and its relatives: one update from scored samples, on up to three learners."""

from dataclasses import dataclass

from rl_megatron._algorithm.losses import CustomLoss, PolicyLoss, ValueLoss, sampler_gap
from rl_megatron._algorithm.recipe import Metrics, Update
from rl_megatron._algorithm.rollouts import Rollouts
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._config import Algorithm
from rl_megatron._learner.learner import Learner
from rl_ppo_fused import kl_estimate


@dataclass(frozen=True)
class PPO:
    algorithm: Algorithm
    policy: Learner
    critic: Learner | None
    reference: Learner | None
    starts_as_reference: bool  # whether the policy began with the reference's weights
    custom_loss: CustomLoss | None

    def update(self, batch: TokenBatch, work: Update) -> Metrics:
        algorithm, rollouts = self.algorithm, Rollouts(batch)
        first, *later = rollouts.mini_batches(algorithm, work.seed)
        trains_policy = work.step >= algorithm.critic_warmup
        unmoved = self.starts_as_reference and not self.policy.steps
        pays_kl = algorithm.kl_in_reward and self.reference is not None and not unmoved

        # The first training pass runs on the weights that enter the update, so its own
        # log-probabilities are the old ones, and are the reference's until the policy has moved.
        wanted = set(batch.trained) - set(first) if trains_policy else set()
        old = work.score(self.policy, batch if pays_kl else batch.only(wanted))
        reference = penalties = None
        if self.reference is not None:
            reference = old if unmoved else work.score(self.reference, batch)
            batch.check_finite(reference, "the reference")
            if pays_kl:
                penalties = algorithm.kl_coef * kl_estimate(old, reference, algorithm.kl_estimator)
        values = None if self.critic is None else work.score(self.critic, batch)
        advantages, returns = rollouts.advantages(algorithm, values, penalties)
        advantages, sampled = advantages.to(old.device), batch.sampler_log_probs()
        work.advantages = advantages

        for indices in (first, *later):
            part, is_first = batch.only(indices), indices is first
            weights = rollouts.token_weights(algorithm, indices).to(old.device)
            if trains_policy:
                loss = PolicyLoss(
                    algorithm,
                    self.custom_loss,
                    weights,
                    advantages,
                    old=None if is_first else old,
                    reference=None if is_first and unmoved else reference,
                    sampled=None if sampled is None else sampled.to(old.device),
                )
                scores = work.optimize(self.policy, part, loss, loss.sample_terms)
                if is_first and not pays_kl:
                    old += scores
            if self.critic is not None and values is not None and returns is not None:
                returns = returns.to(old.device)
                value_loss = ValueLoss(algorithm.value_clip, weights, values, returns)
                work.optimize(self.critic, part, value_loss)
        return rollouts.metrics() | (sampler_gap(batch, sampled, old) if trains_policy else {})
