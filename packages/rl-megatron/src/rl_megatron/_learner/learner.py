"""A `Learner`'s passes: forward, forward and backward, and an optimizer step, at any layout."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rl_ppo_fused
from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._batch.plan import plan_batch
from rl_megatron._batch.token_batch import TokenBatch, accept
from rl_megatron._config import TrainerConfig
from rl_megatron._data.sample import Sample, is_finite
from rl_megatron._dist.agree import merge_disjoint
from rl_megatron._dist.folders import Files, write_folder
from rl_megatron._dist.quiet import without_notices
from rl_megatron._dist.ranks import join
from rl_megatron._errors import InputError, shown
from rl_megatron._families.spec import ModelSpec
from rl_megatron._learner.group_loss import GroupLoss, GroupLosses
from rl_megatron._learner.network import Network, TrainedNetwork
from rl_megatron._learner.token_loss import Loss, SampleTerms, TokenLoss
from rl_megatron._model import export
from rl_megatron._model.gather import stored_tensors


@dataclass(frozen=True)
class PassResult:
    """What `Learner.forward_backward` found. Every rank gets the same.

    Attributes:
        sums: The sum over all trained tokens of `"loss"`, and of whatever else the loss reported.
        scores: What `Learner.forward` would have returned; for groups, `sample_scores`.
        plan: Numbers that describe the plan: `"balance"` and `"tokens_saved"`; for a mixture also
            `"expert_load"` and `"idle_experts"`.
    """

    sums: dict[str, float]
    scores: Tensor
    plan: dict[str, float]


class ShardedModel:
    """The part of a `Learner` that sampling and checkpoints are built on."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._cached_scores: dict[bytes, float] = {}

    @property
    def context_length(self) -> int:
        """The most tokens that a sample may have."""
        return self._network.spec.context_length

    @property
    def steps(self) -> int:
        """The number of optimizer steps that have changed the weights."""
        network = self._network
        return network.optimizer.steps if isinstance(network, TrainedNetwork) else 0

    def forward(self, samples: Sequence[Sample], *, temperature: float | None = None) -> Tensor:
        """Each response token's log-probability, or value, sample after sample; 0 where masked.

        `temperature` replaces the config's.
        """
        network = self._network
        batch = accept(samples, network.spec)
        column = batch.new_column().to(network.ranks.device)
        if not batch.trained:
            return column

        def record(micro_batch: MicroBatch, outputs: Tensor) -> None:
            if not network.gives_values:
                arguments = network.head_arguments(micro_batch)
                if temperature is not None:
                    arguments["temperature"] = temperature
                outputs = rl_ppo_fused.linear_log_probs(outputs, **arguments).log_probs
            if network.ranks.holds_results:
                column[micro_batch.places] = outputs.flatten()

        plan = plan_batch(batch, network.spec, network.config, network.ranks)
        network.score(plan.micro_batches, record)
        return merge_disjoint(column)

    def forward_backward(
        self, samples: Sequence[Sample], loss: Loss, *, sample_terms: SampleTerms | None = None
    ) -> PassResult:
        """Add the gradient of the summed token losses to those since the last optimizer step.

        Args:
            loss: Takes `Outputs` and returns one loss per token, or a dict of such tensors with
                the loss under `"loss"`. It sees a few hundred tokens at a time, so it must treat
                each alone. Nothing is averaged: divide by what you want the mean over.
            sample_terms: For a loss that depends on a token's whole sample. It takes `Outputs`
                and returns `[tokens, ...]` terms, whose sums reach `loss` without a gradient.
        """
        network = trained_network_of(self)
        batch = accept(samples, network.spec)
        plan = plan_batch(batch, network.spec, network.config, network.ranks)
        finish = TokenLoss(network, batch, loss, sample_terms)
        load = network.accumulate(plan.micro_batches, finish)
        try:
            sums = finish.sums()
        except Exception:
            network.has_gradients = False  # they are of a part of the tokens
            raise
        return PassResult(sums, merge_disjoint(finish.column), plan.metrics | load)

    def sample_scores(self, samples: Sequence[Sample], *, cache: bool = False) -> Tensor:
        """One number for each sample, in float64 on the host.

        That is the sum of its part of `forward`, so its response's log-probability. A scorer's is
        the classifier's score of all its tokens. With `cache`, a frozen learner computes it only
        the first time that it meets a sample.
        """
        if cache and self._network.trains:
            raise InputError("only a frozen Learner's scores stay the same, and can be cached")
        batch = self._scored_batch(samples)
        known = self._cached_scores if cache else {}
        if cache and batch.has_top_p:
            raise InputError("scores over the ids that a sampler kept cannot be cached")
        keys: Sequence[Any] = list(map(_digest, batch)) if cache else range(len(batch))
        new = {key: index for index, key in enumerate(keys) if key not in known}
        column = batch.by_sample(self.forward(batch.only(new.values())).cpu())
        known |= {key: math.fsum(column[index].tolist()) for key, index in new.items()}
        return torch.tensor([known[key] for key in keys], dtype=torch.float64, device="cpu")

    def forward_backward_groups(
        self, samples: Sequence[Sample], groups: Sequence[Sequence[int]], loss: GroupLoss
    ) -> PassResult:
        """Like `forward_backward`, for a loss of whole samples' scores, and still in one pass.

        Args:
            groups: Lists of indices, such as pairs. Each must fit in memory as one micro-batch.
            loss: Takes one group's `sample_scores` and its indices, and returns one number.
        """
        network = trained_network_of(self)
        batch = self._scored_batch(samples).in_groups(groups)
        plan = plan_batch(batch, network.spec, network.config, network.ranks)
        finish = GroupLosses(network, batch, groups, loss)
        load = network.accumulate(plan.micro_batches, finish)
        try:
            total, scores = finish.results()
        except Exception:
            network.has_gradients = False  # they are of a part of the groups
            raise
        return PassResult({"loss": total}, scores, plan.metrics | load)

    def _scored_batch(self, samples: Sequence[Sample]) -> TokenBatch:
        spec = self._network.spec
        batch = accept(samples, spec)
        if self._network.is_scorer:
            return batch.at_last_tokens(spec.pad_token_id)
        return batch

    def optimizer_step(self, *, lr: float | None = None) -> float:
        """Clip the gradient, apply it and forget it. Returns its norm before clipping.

        `lr` is this step's learning rate, in place of the settings' and their schedule. If the
        norm is not finite, the weights and the optimizer stay as they were.
        """
        network = trained_network_of(self)
        if not network.has_gradients:
            raise InputError("there is no gradient to apply; call forward_backward first")
        if lr is None:
            return network.step()
        if not (is_finite(lr) and lr >= 0):
            raise InputError(f"lr must be a finite number, 0 or more, not {shown(lr)}")
        return network.step(float(lr))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole tensors, under Hugging Face's names and with any adapter merged in.

        Every rank must read to the end.
        """
        network = self._network
        return stored_tensors(network.all_weights, network.spec, network.ranks)

    def save_model(self, folder: str | Path) -> None:
        """Write the model, its config and any tokenizer as a folder that `transformers` loads.

        A scorer loads as a sequence classifier, and a critic as a token classifier.
        """
        write_folder(Path(folder).expanduser(), "model", _model_files(self._network))

    def save_adapter(self, folder: str | Path) -> None:
        """Write the LoRA adapter as a folder that `peft` loads."""
        network = trained_network_of(self)
        if network.spec.adapter is None or network.is_critic:
            raise InputError("only a policy with lora.rank or lora.adapter has an adapter to save")
        write_folder(Path(folder).expanduser(), "adapter", _adapter_files(network))


def model_files(policy: ShardedModel, critic: ShardedModel | None = None) -> dict[str, Files]:
    """This rank's share of the folders that a run keeps of its models, by their names there."""
    network = network_of(policy)
    folders = {"hf": _model_files(network)}
    if critic is not None and network.config.algorithm.save_critic:
        folders["critic"] = _model_files(network_of(critic))
    return folders | ({"adapter": _adapter_files(network)} if network.spec.adapter else {})


def _model_files(network: Network) -> Files:
    return export.model_files(
        network.all_weights, network.carried, network.spec, network.ranks, critic=network.is_critic
    )


def _digest(sample: Sample) -> bytes:
    """Of its tokens and images, and which tokens are scored over which vocabulary."""
    digest = hashlib.blake2b(digest_size=16)
    sizes = len(sample.tokens), sample.response_length, sample.rollout_vocab_size or 0
    for part in (sizes, sample.tokens, () if sample.loss_mask is None else sample.loss_mask):
        digest.update(np.asarray(part, np.int64).tobytes())
    for image in sample.images or ():
        digest.update(image.digest.encode())
    return digest.digest()


def _adapter_files(network: Network) -> Files:
    name = network.config.model
    folder = Path(network.config.model).expanduser()
    base_model = str(folder.absolute()) if folder.is_dir() else name
    return export.adapter_files(network.all_weights, network.spec, network.ranks, base_model)


def build_network(spec: ModelSpec, config: TrainerConfig, frozen: bool, **role: Any) -> Network:
    ranks = join(config.layout)
    if spec.experts and ranks.etp.size() != config.layout.etp:
        raise InputError(
            f"layout.etp is {config.layout.etp}, but Megatron's process groups in this job were "
            f"made with expert_tensor_parallel_size={ranks.etp.size()}"
        )
    with without_notices():
        return (Network if frozen else TrainedNetwork)(spec, config, ranks, **role)


def network_of(learner: ShardedModel) -> Network:
    """The package's own way behind a learner, for sampling and checkpoints."""
    return learner._network  # noqa: SLF001 (this module's class)


def trained_network_of(learner: ShardedModel) -> TrainedNetwork:
    network = network_of(learner)
    if not isinstance(network, TrainedNetwork):
        raise InputError("this Learner is frozen, so it has no gradients and no optimizer")
    return network
