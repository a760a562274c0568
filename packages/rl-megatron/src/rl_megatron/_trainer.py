"""The update: from scored samples to new weights."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

import rl_ppo_fused
from rl_dpsched import CostModel
from rl_megatron import _checkpoint
from rl_megatron._config import TrainerConfig
from rl_megatron._data.sample import Sample, check_samples
from rl_megatron._errors import InputError
from rl_megatron._loss import TOKEN_MEANS, CustomLoss, PolicyLoss, Targets, ValueLoss
from rl_megatron._micro_batch import MicroBatch, plan_micro_batches
from rl_megatron._model.hf_files import save_model, whole_weights
from rl_megatron._model.spec import find_models
from rl_megatron._network import Network, TrainedNetwork
from rl_megatron._ranks import from_all, join, merge_disjoint, together
from rl_megatron._rollouts import Rollouts, check_for_algorithm

Metrics = dict[str, float]


class Trainer:
    """A policy, with its critic and reference if the algorithm has them, at one layout.

    Every rank of the job builds one and makes the same calls with the same arguments. It uses the
    job's process groups, and makes those that are missing. `loss` replaces the preset's policy
    loss: it takes `LossInputs` and returns one value per token.

    Attributes:
        step: The number of updates so far.
    """

    def __init__(self, config: TrainerConfig, *, loss: CustomLoss | None = None) -> None:
        self.config, self.step, self._custom_loss = config, 0, loss
        self._ranks = ranks = join(config.layout)
        spec, reference = together(lambda: find_models(config))
        self._cost = CostModel.from_hf_config(spec.hf)
        self._policy = TrainedNetwork(spec, config, ranks)
        self._critic = None
        if config.algorithm.has_critic:
            self._critic = TrainedNetwork(spec, config, ranks, critic=True)
        self._reference = None if reference is None else Network(reference, config, ranks)

    def update(self, samples: Sequence[Sample]) -> Metrics:
        """Train on the whole batch, which every rank passes. All get the same metrics.

        An optimizer step whose gradient is not finite changes nothing, and counts in `skipped`.
        """
        started, algorithm, device = time.perf_counter(), self.config.algorithm, self._ranks.device
        rollouts = self._accept(samples, for_update=True)
        first, *later = rollouts.mini_batches(algorithm, f"{self.config.seed}/{self.step}")
        everything = set(range(len(samples)))

        # The first training pass runs on the weights that enter the update, so its own
        # log-probabilities are the old ones, and are the reference's until the policy has moved.
        old = self._score(self._policy, rollouts, everything - set(first))
        reference = None
        if self._reference is not None:
            unmoved = self._reference.spec is self._policy.spec and not self._optimizer_steps
            reference = old if unmoved else self._score(self._reference, rollouts, everything)
        values = None if self._critic is None else self._score(self._critic, rollouts, everything)
        columns = rollouts.advantages(algorithm, None if values is None else values.cpu())
        advantages, returns = (column.to(device) for column in columns)
        sampled = rollouts.sampler_log_probs()

        reports = []
        for indices in (first, *later):
            is_first = indices is first
            batches, balance = self._plan(rollouts, indices)
            weights = rollouts.token_weights(algorithm, indices).to(device)
            targets = Targets(
                weights,
                advantages,
                None if is_first else old,
                None if is_first and reference is old else reference,
                None if sampled is None else sampled.to(device),
            )
            loss = PolicyLoss(self._policy, targets, self._custom_loss)
            norm = self._policy.train(batches, loss)
            if is_first and later:
                old += merge_disjoint(loss.log_probs)
            total, *sums = loss.totals.all_reduce().value().tolist()
            tokens = max(1, int(rollouts.batch.trained_counts[indices].sum()))
            report = {"loss": total, "grad_norm": norm, "balance": balance}
            report |= {name: sum_ / tokens for name, sum_ in zip(TOKEN_MEANS, sums, strict=True)}
            if self._reference is None:
                del report["reference_kl"]
            if self._critic is not None and values is not None:
                value_loss = ValueLoss(self._critic, weights, values, returns)
                report["critic_grad_norm"] = self._critic.train(batches, value_loss)
                report["value_loss"] = value_loss.totals.all_reduce().value().item()
            reports.append(report)
        self.step += 1
        return self._summarize(rollouts, reports, started)

    def log_probs(self, samples: Sequence[Sample]) -> list[Tensor]:
        """The policy's log-probability of each sample's response tokens; 0 where masked."""
        rollouts = self._accept(samples, for_update=False)
        column = self._score(self._policy, rollouts, set(range(len(samples))))
        return list(column.split([sample.response_length for sample in samples]))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The policy's whole tensors under Hugging Face's names. Every rank reads to the end."""
        return whole_weights(self._policy.weights, self._ranks)

    def save_model(self, folder: str | Path) -> None:
        """Write the policy, its config and any tokenizer as a folder that `transformers` loads."""
        save_model(self._policy.weights, self._policy.spec, self._ranks, Path(folder).expanduser())

    def save_checkpoint(self, folder: str | Path) -> None:
        """Write the master weights and optimizer state of the policy and the critic."""
        _checkpoint.save(Path(folder).expanduser(), self._trained, self.step)

    def load_checkpoint(self, folder: str | Path) -> None:
        """Go on from a checkpoint that was saved at any layout."""
        self.step = _checkpoint.load(Path(folder).expanduser(), self._trained).step

    @property
    def _trained(self) -> dict[str, TrainedNetwork]:
        return {"policy": self._policy} | ({"critic": self._critic} if self._critic else {})

    @property
    def _optimizer_steps(self) -> int:
        return self._policy.optimizer.adam.steps

    def _accept(self, samples: Sequence[Sample], *, for_update: bool) -> Rollouts:
        hf = self._policy.spec.hf

        def check() -> Rollouts:
            check_samples(samples, vocab_size=hf.vocab_size, max_length=hf.max_position_embeddings)
            rollouts = Rollouts(samples)
            if for_update:
                check_for_algorithm(rollouts, self.config.algorithm)
            return rollouts

        rollouts = together(check)
        if len(set(from_all(rollouts.fingerprint()))) > 1:
            raise InputError("the ranks passed different samples; each must pass the whole batch")
        return rollouts

    def _plan(self, rollouts: Rollouts, indices: Sequence[int]) -> tuple[list[MicroBatch], float]:
        return plan_micro_batches(rollouts, indices, self._cost, self.config, self._ranks)

    def _score(self, network: Network, rollouts: Rollouts, indices: set[int]) -> Tensor:
        """The column of these samples' log-probabilities, or a critic's values, on every rank."""
        column = rollouts.new_column().to(self._ranks.device)
        if not indices:
            return column

        def record(batch: MicroBatch, outputs: Tensor) -> None:
            if network is not self._critic:
                arguments = network.head_arguments(batch)
                outputs = rl_ppo_fused.linear_log_probs(outputs, **arguments).log_probs
            if self._ranks.holds_results:
                column[batch.places] = outputs.flatten()

        network.score(self._plan(rollouts, sorted(indices))[0], record)
        return merge_disjoint(column)

    def _summarize(self, rollouts: Rollouts, reports: list[Metrics], started: float) -> Metrics:
        metrics: Metrics = {"step": self.step}
        for name in reports[0]:
            metrics[name] = sum(report[name] for report in reports) / len(reports)
        norms = [value for report in reports for name, value in report.items() if "norm" in name]
        seconds = max(from_all(time.perf_counter() - started))
        return metrics | {
            "reward": math.fsum(rollouts.rewards) / len(rollouts.rewards),
            "response_length": int(rollouts.batch.response_lengths.sum()) / len(rollouts.samples),
            "skipped": sum(not math.isfinite(norm) for norm in norms),
            "tokens_per_second": int(rollouts.batch.total_lengths.sum()) / seconds,
        }
