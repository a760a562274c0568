"""The `Trainer`: an algorithm with its learners, as users hold it."""

import copy
import functools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from rl_envs import Chat
from rl_envs.support import load_named
from rl_megatron._algorithm.base import BaseAlgorithm
from rl_megatron._algorithm.learner import critic_for, frozen_for, learner_for
from rl_megatron._algorithm.losses import CustomLoss
from rl_megatron._algorithm.rollouts import Rollouts, check_for_algorithm, sum_in_order
from rl_megatron._algorithm.update import Update
from rl_megatron._algorithm.update_log import UpdateLog
from rl_megatron._batch.token_batch import TokenBatch, accept
from rl_megatron._config import TrainerConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.algorithm_class import algorithm_class
from rl_megatron._config.section import names_code
from rl_megatron._data.checks import check_samples
from rl_megatron._data.sample import Sample, plain
from rl_megatron._dist.agree import from_all, together
from rl_megatron._dist.memory import memory_explained, peak_gib
from rl_megatron._dist.ranks import join
from rl_megatron._episodes.inputs import image_format, make_chat, required_tokenizer
from rl_megatron._episodes.rows import Row, with_advantages
from rl_megatron._errors import InputError, shown
from rl_megatron._families.find import find_other_models, find_policy
from rl_megatron._generate.interface import Answer, Request
from rl_megatron._learner.learner import network_of, trained_network_of
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._run.weights_digest import weights_digest
from rl_megatron._store import checkpoint


class Trainer:
    """Makes the algorithm's updates from samples, inside a job of your own.

    Every rank of the job builds one and makes the same calls with the same arguments. It uses the
    job's process groups, and makes those that are missing. `loss` replaces the preset's policy
    loss: it takes `LossInputs` and returns one value per token, or a dict of such tensors with
    the loss under `"loss"`.

    Attributes:
        step: The number of updates so far.
        algorithm: The `BaseAlgorithm` that `algorithm.name` chose.
        policy, critic, reference, teacher: Its `Learner`s; `None` where the algorithm has none.
    """

    def __init__(self, config: TrainerConfig, *, loss: CustomLoss | None = None) -> None:
        self.config = config
        self.step = 0
        settings = config.algorithm
        join(config.layout)
        self._spec = spec = together(lambda: find_policy(config))
        others = together(lambda: find_other_models(config, spec))
        kind = together(lambda: algorithm_class(settings.name))
        if loss is None and names_code(settings.loss):
            loss = together(lambda: load_named(settings.loss, "loss"))
        if loss is not None and "loss" in kind.unused:
            raise InputError(f"{settings.name} has its own loss; for another, use a Learner")
        self._custom_loss = loss
        self._needs = needs_of(settings)
        self._advantages: list[tuple[float, int]] | None = None
        with memory_explained(config):
            self.policy = learner_for(spec, config)
            critic_spec = others.pop("critic", None)
            self.critic = critic_for(self.policy, critic_spec) if settings.has_critic else None
            frozen = {role: frozen_for(self.policy, each) for role, each in others.items()}
        self.reference = frozen.get("reference")
        self.teacher = frozen.get("teacher")

        @functools.cache
        def chat() -> Chat:
            tokenizer = required_tokenizer(config, spec)
            images = image_format(spec, tokenizer)
            return make_chat(config, tokenizer, spec.context_length, spec.vocab_size, images)

        self.algorithm: BaseAlgorithm = together(
            lambda: kind(settings, self.policy, self.critic, frozen, chat)
        )

    @property
    def algorithm_state(self) -> dict[str, Any]:
        """A copy of the algorithm's `state`, as a checkpoint holds it."""
        try:
            return dict(json.loads(json.dumps(self.algorithm.state, allow_nan=False)))
        except (TypeError, ValueError) as error:
            name = self.config.algorithm.name
            raise InputError(f"the state of {name} must be JSON values: {error}") from None

    @algorithm_state.setter
    def algorithm_state(self, state: Mapping[str, Any]) -> None:
        self.algorithm.state = copy.deepcopy(dict(state))

    def update(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Train on the whole batch, which every rank passes. All get the same metrics.

        An optimizer step whose gradient is not finite changes nothing, and counts in `skipped`.
        """
        started = time.perf_counter()
        config = self.config
        settings = config.algorithm
        batch = accept(samples, self._spec)
        together(lambda: self._check(batch))
        if not self._needs.samples:
            # Normalised over the few ids that a sampler kept, there may be nothing to learn.
            batch = copy.copy(batch)
            batch.has_top_p = False
        has_pairs = self._needs.data == "pairs"
        rollouts = Rollouts(batch, pairs=has_pairs)
        log = UpdateLog()
        # Counted in optimizer steps, so that an update with nothing to train leaves no trace.
        made = (self.critic or self.policy).steps // (settings.epochs * settings.mini_batches)
        seed = f"{config.seed}/{made}"
        frozen = self.algorithm.frozen
        update = Update(rollouts, self.step, seed, self.policy, frozen, self._custom_loss, log)
        with memory_explained(config):
            # A warm-up has no pass of the policy that would show a faulty sampler. The policy stays
            # as it is meanwhile, so one look is enough.
            begins_warmup = settings.critic_warmup and not self.step
            if begins_warmup and (sampled := batch.sampler_log_probs()) is not None:
                log.report_gap(batch, sampled, update.score(self.policy))
            own = numbers_of(self.algorithm.update(update), settings.name)
        # Through JSON and back, so that an unbroken run sees what a resumed one would.
        self.algorithm.state = self.algorithm_state
        self.step += 1
        self._advantages = None if log.advantages is None else _totals(batch, log.advantages)
        metrics = {"step": self.step, **log.metrics()}
        metrics |= (rollouts.metrics() if self._needs.rewards else {}) | own | {"step": self.step}
        if "sampler_gap" in metrics:  # `verify` hashes the metrics in order, and has it here
            metrics["sampler_gap"] = metrics.pop("sampler_gap")
        answers = len(batch) if has_pairs else len(rollouts.rewards)
        metrics["response_length"] = _sampled_tokens(batch) / answers
        metrics["trained_tokens"] = batch.trained_tokens
        if config.exact:
            metrics["samples_digest"] = batch.fingerprint()
            metrics["weights_digest"] = weights_digest(trained_networks(self).values())
        costs = log.seconds | {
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
        return self.policy.sample(requests, version=self.step)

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
        """Write the master weights and optimizer state of the trained models, and any state."""
        checkpoint.save(
            Path(folder).expanduser(),
            trained_networks(self),
            self.step,
            algorithm_state=self.algorithm_state,
        )

    def load_checkpoint(self, folder: str | Path) -> None:
        """Go on from a checkpoint that was saved at any layout."""
        manifest = checkpoint.load(Path(folder).expanduser(), trained_networks(self))
        self.step = manifest.step
        self.algorithm_state = manifest.algorithm_state

    def _check(self, batch: TokenBatch) -> None:
        check_for_algorithm(batch, self.config.algorithm)
        own = self._spec
        critic = {} if self.critic is None else {"critic": self.critic}
        for role, learner in {**self.algorithm.frozen, **critic}.items():
            spec = network_of(learner).spec
            if spec.vocab_size < own.vocab_size or spec.context_length < own.context_length:
                try:
                    check_samples(batch, vocab_size=spec.vocab_size, max_length=spec.context_length)
                except InputError as error:
                    raise InputError(f"{role}_model cannot score {error}") from None


def numbers_of(metrics: Mapping[str, Any] | None, algorithm: str) -> dict[str, float]:
    """The metrics that an algorithm returned, as plain numbers."""
    try:
        return {str(name): float(value) for name, value in dict(metrics or {}).items()}
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{algorithm} must return a dict of numbers or None, not {shown(plain(metrics))}"
        ) from None


def _totals(batch: TokenBatch, column: Tensor) -> list[tuple[float, int]]:
    """Each sample's sum over its trained tokens, and their number."""
    sums = map(sum_in_order, batch.by_sample(batch.masked(column)))
    return list(zip(sums, batch.lengths.trained_counts.tolist(), strict=True))


def _sampled_tokens(batch: TokenBatch) -> int:
    """A sample's masked tokens are observations, unless all of it is masked."""
    counts = batch.lengths.trained_counts
    return int(counts.where(counts > 0, batch.lengths.response_lengths).sum())


def rows_after_update(trainer: Trainer, rows: Sequence[Row]) -> list[Row]:
    """The rows of the last update's episodes, with the advantages that it gave them."""
    return with_advantages(rows, trainer._advantages)  # noqa: SLF001 (this module's class)


def trained_networks(trainer: Trainer) -> dict[str, TrainedNetwork]:
    """What a checkpoint holds, under the names that it has there."""
    learners = {"policy": trainer.policy, "critic": trainer.critic}
    return {name: trained_network_of(each) for name, each in learners.items() if each is not None}
