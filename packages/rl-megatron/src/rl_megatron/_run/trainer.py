"""The `Trainer`: an algorithm with its learners, as users hold it."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch import Tensor

from rl_envs.support import load_named
from rl_megatron._algorithm.distill import Distill
from rl_megatron._algorithm.losses import CustomLoss
from rl_megatron._algorithm.ppo import PPO
from rl_megatron._algorithm.recipe import Metrics, Recipe, Update
from rl_megatron._algorithm.rollouts import Rollouts, check_for_algorithm
from rl_megatron._algorithm.sft import SFT
from rl_megatron._batch.token_batch import TokenBatch, accept
from rl_megatron._config import RunConfig, Sampling, TrainerConfig
from rl_megatron._config.section import names_code
from rl_megatron._data.checks import check_samples
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all, together
from rl_megatron._dist.memory import memory_explained, peak_gib
from rl_megatron._dist.ranks import join
from rl_megatron._episodes.rows import Row, with_advantages
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_models
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tokenizer import load_tokenizer
from rl_megatron._generate.engine import Engine
from rl_megatron._generate.interface import Answer, Request
from rl_megatron._learner.learner import (
    Learner,
    critic_for,
    learner_for,
    network_of,
    reference_for,
    trained_network_of,
)
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._run.weights_digest import weights_digest
from rl_megatron._store import checkpoint


class Trainer:
    """Makes the algorithm's updates from samples, inside a job of your own.

    Every rank of the job builds one and makes the same calls with the same arguments. It uses the
    job's process groups, and makes those that are missing. `loss` replaces the preset's policy
    loss: it takes `LossInputs` and returns one value per token.

    Attributes:
        step: The number of updates so far.
        policy, critic, reference, teacher: Its `Learner`s; `None` where the algorithm has none.
    """

    def __init__(self, config: TrainerConfig, *, loss: CustomLoss | None = None) -> None:
        self.config, self.step = config, 0
        join(config.layout)
        self._spec, other = together(lambda: find_models(config))
        algorithm = config.algorithm
        if loss is None and names_code(algorithm.loss):
            loss = together(lambda: load_named(algorithm.loss, "loss", Callable))
        if loss is not None and algorithm.name == "sft":
            raise InputError("sft has its own loss; for another, use a Learner")
        self._engine: Engine | None = None
        self.algorithm_state: dict[str, object] = {}
        self._advantages: list[tuple[float, int]] | None = None
        self.reference: Learner | None = None
        self.teacher: Learner | None = None
        with memory_explained(config):
            self.policy = learner_for(self._spec, config)
            self.critic = critic_for(self.policy) if algorithm.has_critic else None
            self._recipe = self._choose_recipe(other, loss)

    def _choose_recipe(self, other: ModelSpec | None, loss: CustomLoss | None) -> Recipe:
        """It also builds `other`, the frozen model that the loss compares the policy with."""
        algorithm, policy = self.config.algorithm, self.policy
        if algorithm.name == "sft":
            return SFT(algorithm, policy)
        if algorithm.name == "distill" and other is not None:
            self.teacher = learner_for(other, self.config, frozen=True)
            return Distill(algorithm, policy, self.teacher, loss)
        self.reference = None if other is None else reference_for(policy, other)
        return PPO(algorithm, policy, self.critic, self.reference, other is self._spec, loss)

    def update(self, samples: Sequence[Sample]) -> Metrics:
        """Train on the whole batch, which every rank passes. All get the same metrics.

        An optimizer step whose gradient is not finite changes nothing, and counts in `skipped`.
        """
        started, batch = time.perf_counter(), accept(samples, self._spec)
        together(lambda: self._check(batch))
        config, algorithm = self.config, self.config.algorithm
        # Counted in optimizer steps, so that an update with nothing to train leaves no trace.
        made = (self.critic or self.policy).steps // (algorithm.epochs * algorithm.mini_batches)
        work = Update(self.step, f"{config.seed}/{made}")
        with memory_explained(config):
            own = self._recipe.update(batch, work)
        self.step += 1
        metrics = {"step": self.step, **work.metrics(), **own}
        self._advantages = None
        if work.advantages is not None:
            sums = [float(x.sum(dtype="float64")) for x in batch.by_sample(work.advantages.cpu())]
            self._advantages = list(zip(sums, batch.lengths.trained_counts.tolist(), strict=True))
        metrics["response_length"] = _response_length(batch)
        metrics["trained_tokens"] = batch.trained_tokens
        if config.exact:
            metrics["samples_digest"] = batch.fingerprint()
            metrics["weights_digest"] = weights_digest(trained_networks(self).values())
        costs = work.seconds | {
            "update_seconds": time.perf_counter() - started,
            "peak_memory_gib": peak_gib(network_of(self.policy).ranks.device),
        }
        everyone = from_all(costs)
        metrics |= {name: max(each[name] for each in everyone) for name in costs}
        tokens = int(batch.lengths.total_lengths.sum())
        return metrics | {"tokens_per_second": tokens / metrics["update_seconds"]}

    def sample(self, requests: Sequence[Request]) -> list[Sequence[Answer]]:
        """Draw each request's answers from the policy. Every rank passes all, and gets all.

        An answer depends only on its prompt, its seed and the weights. With `exact` that holds to
        the bit, and its `log_probs` are those of `log_probs` and `update` at that temperature.
        """
        if self._engine is None:
            settings = self.config.sampling if isinstance(self.config, RunConfig) else Sampling()
            tokenizer = together(lambda: load_tokenizer(self._spec))
            self._engine = Engine(network_of(self.policy), settings, tokenizer)
        with memory_explained(self.config, sampling=True):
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

    def save_adapter(self, folder: str | Path) -> None:
        """Write the policy's LoRA adapter as a folder that `peft` loads."""
        self.policy.save_adapter(folder)

    def save_checkpoint(self, folder: str | Path) -> None:
        """Write the master weights and optimizer state of the policy and the critic."""
        checkpoint.save(Path(folder).expanduser(), trained_networks(self), self.step)

    def load_checkpoint(self, folder: str | Path) -> None:
        """Go on from a checkpoint that was saved at any layout."""
        self.step = checkpoint.load(Path(folder).expanduser(), trained_networks(self)).step

    def _check(self, batch: TokenBatch) -> None:
        check_for_algorithm(batch, self.config.algorithm)
        if self.teacher is not None:
            spec, own = network_of(self.teacher).spec, self._spec
            if spec.vocab_size < own.vocab_size or spec.context_length < own.context_length:
                try:
                    check_samples(batch, vocab_size=spec.vocab_size, max_length=spec.context_length)
                except InputError as error:
                    raise InputError(f"teacher_model cannot score {error}") from None


def _response_length(batch: TokenBatch) -> float:
    """A rollout's mean number of sampled tokens. Masked ones are observations, unless all are."""
    counts = batch.lengths.trained_counts
    sampled = counts.where(counts > 0, batch.lengths.response_lengths)
    return int(sampled.sum()) / len(Rollouts(batch).rewards)


def rows_after_update(trainer: Trainer, rows: Sequence[Row]) -> list[Row]:
    """The rows of the last update's episodes, with the advantages that it gave them."""
    return with_advantages(rows, trainer._advantages)  # noqa: SLF001 (this module's class)


def trained_networks(trainer: Trainer) -> dict[str, TrainedNetwork]:
    """What a checkpoint holds, under the names that it has there."""
    learners = {"policy": trainer.policy, "critic": trainer.critic}
    return {name: trained_network_of(each) for name, each in learners.items() if each is not None}
