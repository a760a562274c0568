"""The `Trainer`: an algorithm with its learners, as users hold it."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch import Tensor

from rl_envs.support import load_named
from rl_megatron._algorithm.losses import CustomLoss
from rl_megatron._algorithm.ppo import PPO, Metrics
from rl_megatron._algorithm.rollouts import check_for_algorithm
from rl_megatron._batch.token_batch import accept
from rl_megatron._config import RunConfig, Sampling, TrainerConfig
from rl_megatron._config.section import names_code
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all, together
from rl_megatron._dist.ranks import join
from rl_megatron._families.find import find_models
from rl_megatron._families.tokenizer import load_tokenizer
from rl_megatron._generate.engine import Engine
from rl_megatron._generate.interface import Answer, Request
from rl_megatron._learner.learner import Learner, network_of, trained_network_of
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._run import checkpoint


class Trainer:
    """Makes PPO updates from scored samples, inside a job of your own.

    Every rank of the job builds one and makes the same calls with the same arguments. It uses the
    job's process groups, and makes those that are missing. `loss` replaces the preset's policy
    loss: it takes `LossInputs` and returns one value per token.

    Attributes:
        step: The number of updates so far.
        policy, critic, reference: Its `Learner`s; `None` for one that the algorithm does not have.
    """

    def __init__(self, config: TrainerConfig, *, loss: CustomLoss | None = None) -> None:
        self.config, self.step = config, 0
        join(config.layout)
        self._spec, reference = together(lambda: find_models(config))
        if loss is None and names_code(config.algorithm.loss):
            loss = together(lambda: load_named(config.algorithm.loss, "loss", Callable))

        def learner(folder: Path, **role: bool) -> Learner:
            return Learner(config.model_copy(update={"model": str(folder)}), **role)

        self.policy = learner(self._spec.folder)
        has_critic = config.algorithm.has_critic
        self.critic = learner(self._spec.folder, critic=True) if has_critic else None
        self.reference = None if reference is None else learner(reference.folder, frozen=True)
        self._engine: Engine | None = None
        same_start = reference is self._spec
        self._ppo = PPO(
            config.algorithm, self.policy, self.critic, self.reference, same_start, loss
        )

    def update(self, samples: Sequence[Sample]) -> Metrics:
        """Train on the whole batch, which every rank passes. All get the same metrics.

        An optimizer step whose gradient is not finite changes nothing, and counts in `skipped`.
        """
        started, batch = time.perf_counter(), accept(samples, self._spec)
        together(lambda: check_for_algorithm(batch, self.config.algorithm))
        metrics = self._ppo.update(batch, f"{self.config.seed}/{self.step}")
        self.step += 1
        seconds = max(from_all(time.perf_counter() - started))
        speed = int(batch.lengths.total_lengths.sum()) / seconds
        return {"step": self.step, **metrics, "tokens_per_second": speed}

    def sample(self, requests: Sequence[Request]) -> list[Sequence[Answer]]:
        """Draw each request's answers from the policy. Every rank passes all, and gets all.

        An answer depends only on its prompt, its seed and the weights. With `exact` that holds to
        the bit, and its `log_probs` are those of `log_probs` and `update` at that temperature.
        """
        if self._engine is None:
            settings = self.config.sampling if isinstance(self.config, RunConfig) else Sampling()
            tokenizer = together(lambda: load_tokenizer(self._spec))
            self._engine = Engine(network_of(self.policy), settings, tokenizer)
        return self._engine.sample(requests, self.step)

    def log_probs(self, samples: Sequence[Sample]) -> list[Tensor]:
        """The policy's log-probability of each sample's response tokens; 0 where masked."""
        column = self.policy.forward(samples)
        return list(column.split([sample.response_length for sample in samples]))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The policy's whole tensors under Hugging Face's names. Every rank reads to the end."""
        return self.policy.weights()

    def save_model(self, folder: str | Path) -> None:
        """Write the policy, its config and any tokenizer as a folder that `transformers` loads."""
        self.policy.save_model(folder)

    def save_checkpoint(self, folder: str | Path) -> None:
        """Write the master weights and optimizer state of the policy and the critic."""
        checkpoint.save(Path(folder).expanduser(), trained_networks(self), self.step)

    def load_checkpoint(self, folder: str | Path) -> None:
        """Go on from a checkpoint that was saved at any layout."""
        self.step = checkpoint.load(Path(folder).expanduser(), trained_networks(self)).step


def trained_networks(trainer: Trainer) -> dict[str, TrainedNetwork]:
    """What a checkpoint holds, under the names that it has there."""
    learners = {"policy": trainer.policy, "critic": trainer.critic}
    return {name: trained_network_of(each) for name, each in learners.items() if each is not None}
