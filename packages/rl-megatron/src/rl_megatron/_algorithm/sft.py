"""Supervised fine-tuning: the negative log-probability of the given tokens."""

import copy
import functools
from dataclasses import dataclass

from torch import Tensor

from rl_megatron._algorithm.recipe import Metrics, Update
from rl_megatron._algorithm.rollouts import Rollouts
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._config import Algorithm
from rl_megatron._learner.learner import Learner, network_of
from rl_megatron._learner.token_loss import Outputs


@dataclass(frozen=True)
class SFT:
    algorithm: Algorithm
    policy: Learner

    def update(self, batch: TokenBatch, work: Update) -> Metrics:
        batch = copy.copy(batch)
        batch.has_top_p = False  # over the ids that a sampler kept, there may be nothing to learn
        rollouts, device = Rollouts(batch), network_of(self.policy).ranks.device
        for indices in rollouts.mini_batches(self.algorithm, work.seed):
            weights = rollouts.token_weights(self.algorithm, indices).to(device)
            work.optimize(self.policy, batch.only(indices), functools.partial(_loss, weights))
        return {}


def _loss(weights: Tensor, outputs: Outputs) -> dict[str, Tensor]:
    return {"loss": -outputs.scores * weights[outputs.places], "entropy": outputs.entropy}
