"""On-policy distillation: a token's advantage is how much likelier a teacher finds it."""

from dataclasses import dataclass

from torch import Tensor

from rl_megatron._algorithm.losses import CustomLoss, PolicyLoss, sampler_gap
from rl_megatron._algorithm.recipe import Metrics, Update
from rl_megatron._algorithm.rollouts import Rollouts
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._config import Algorithm
from rl_megatron._learner.learner import Learner


@dataclass(frozen=True)
class Distill:
    algorithm: Algorithm
    policy: Learner
    teacher: Learner
    custom_loss: CustomLoss | None

    def update(self, batch: TokenBatch, work: Update) -> Metrics:
        algorithm, rollouts = self.algorithm, Rollouts(batch)
        first, *later = rollouts.mini_batches(algorithm, work.seed)
        taught, sampled = work.score(self.teacher, batch), batch.sampler_log_probs()
        batch.check_finite(taught, "the teacher")
        # As in PPO, the first training pass gives its own samples' old log-probabilities.
        old = work.score(self.policy, batch.only(set(batch.trained) - set(first)))
        for indices in (first, *later):
            loss = _DistillLoss(
                algorithm,
                self.custom_loss,
                rollouts.token_weights(algorithm, indices).to(old.device),
                taught,
                old=None if indices is first else old,
                reference=None,
                sampled=None if sampled is None else sampled.to(old.device),
            )
            scores = work.optimize(self.policy, batch.only(indices), loss, loss.sample_terms)
            if indices is first:
                old += scores
        work.advantages = taught - old
        # NumPy's sum, unlike torch's, does not depend on the number of threads.
        gap = float((old - taught).cpu().numpy().sum(dtype="float64"))
        return {"teacher_kl": gap / max(1, batch.trained_tokens)} | sampler_gap(batch, sampled, old)


class _DistillLoss(PolicyLoss):
    """Its column of `advantages` holds the teacher's log-probabilities."""

    def advantages_at(self, places: Tensor, old: Tensor) -> Tensor:
        return self.advantages[places] - old
