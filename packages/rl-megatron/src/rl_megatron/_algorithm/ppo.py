"""PPO and its relatives: one update from scored samples, on up to three learners."""

import math
from dataclasses import dataclass

from torch import Tensor

from rl_megatron._algorithm.losses import TOKEN_MEANS, CustomLoss, PolicyLoss, ValueLoss
from rl_megatron._algorithm.rollouts import Rollouts
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._config import Algorithm
from rl_megatron._learner.learner import Learner

Metrics = dict[str, float]


@dataclass(frozen=True)
class PPO:
    algorithm: Algorithm
    policy: Learner
    critic: Learner | None
    reference: Learner | None
    starts_as_reference: bool  # whether the policy began with the reference's weights
    custom_loss: CustomLoss | None

    def update(self, batch: TokenBatch, seed: str) -> Metrics:
        algorithm, rollouts = self.algorithm, Rollouts(batch)
        first, *later = rollouts.mini_batches(algorithm, seed)

        # The first training pass runs on the weights that enter the update, so its own
        # log-probabilities are the old ones, and are the reference's until the policy has moved.
        old = self.policy.forward(batch.only(set(batch.trained) - set(first)))
        unmoved, reference = self.starts_as_reference and not self.policy.steps, None
        if self.reference is not None:
            reference = old if unmoved else self.reference.forward(batch)
        values = None if self.critic is None else self.critic.forward(batch)
        columns = rollouts.advantages(algorithm, None if values is None else values.cpu())
        advantages, returns = (column.to(old.device) for column in columns)
        sampled = batch.sampler_log_probs()

        reports = []
        for indices in (first, *later):
            part, is_first = batch.only(indices), indices is first
            weights = rollouts.token_weights(algorithm, indices).to(old.device)
            loss = PolicyLoss(
                algorithm,
                self.custom_loss,
                weights,
                advantages,
                old=None if is_first else old,
                reference=None if is_first and unmoved else reference,
                sampled=None if sampled is None else sampled.to(old.device),
            )
            result = self.policy.forward_backward(part, loss, sample_terms=loss.sample_terms)
            if is_first:
                old += result.scores
            report = {"loss": result.sums["loss"], "grad_norm": self.policy.optimizer_step()}
            report |= result.plan
            for name in TOKEN_MEANS:
                if name != "reference_kl" or self.reference is not None:
                    report[name] = result.sums.get(name, 0.0) / max(1, part.trained_tokens)
            if self.critic is not None and values is not None:
                value_loss = ValueLoss(algorithm.value_clip, weights, values, returns)
                result = self.critic.forward_backward(part, value_loss)
                report["critic_grad_norm"] = self.critic.optimizer_step()
                report["value_loss"] = result.sums["loss"]
            reports.append(report)
        return _summarize(rollouts, reports) | _sampler_gap(batch, sampled, old)


def _sampler_gap(batch: TokenBatch, sampled: Tensor | None, old: Tensor) -> Metrics:
    if sampled is None or not batch.trained:
        return {}
    return {"sampler_gap": (sampled - old.cpu())[batch.lengths.loss_mask.bool()].abs().max().item()}


def _summarize(rollouts: Rollouts, reports: list[Metrics]) -> Metrics:
    means = {name: sum(report[name] for report in reports) / len(reports) for name in reports[0]}
    norms = [value for report in reports for name, value in report.items() if "norm" in name]
    return means | {
        "reward": math.fsum(rollouts.rewards) / len(rollouts.rewards),
        "response_length": int(rollouts.batch.lengths.response_lengths.sum()) / len(rollouts.batch),
        "skipped": sum(not math.isfinite(norm) for norm in norms),
    }
