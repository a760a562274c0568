"""The `Learner`: forward, forward and backward, and an optimizer step, at any layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

import rl_ppo_fused
from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._batch.plan import plan_batch
from rl_megatron._batch.token_batch import accept
from rl_megatron._config import TrainerConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import merge_disjoint, together
from rl_megatron._dist.folders import Files, write_folder
from rl_megatron._dist.quiet import without_notices
from rl_megatron._dist.ranks import join
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_policy
from rl_megatron._families.spec import ModelSpec
from rl_megatron._learner.network import Network, TrainedNetwork
from rl_megatron._learner.token_loss import Loss, SampleTerms, TokenLoss
from rl_megatron._model import export
from rl_megatron._model.gather import stored_tensors


@dataclass(frozen=True)
class PassResult:
    """What `Learner.forward_backward` found. Every rank gets the same.

    Attributes:
        sums: The sum over all trained tokens of `"loss"`, and of whatever else the loss reported.
        scores: What `Learner.forward` would have returned.
        plan: Numbers that describe the plan: `"balance"` and `"tokens_saved"`; for a mixture also
            `"expert_load"` and `"idle_experts"`.
    """

    sums: dict[str, float]
    scores: Tensor
    plan: dict[str, float]


class Learner:
    """One model, sharded over the job's ranks, to train with a loss of your own.

    It knows nothing of rewards, and ignores `config.algorithm`. Every rank builds one and makes
    the same calls with the same samples; the layout changes only the speed.

        learner = Learner(TrainerConfig(model="my-model"))
        learner.forward_backward(samples, lambda tokens: -tokens.scores)
        learner.optimizer_step()

    Args:
        critic: Give each token a value, from a head that starts at zero, in place of its
            log-probability, and learn at `optimizer.critic_lr`.
        frozen: Keep no gradients or optimizer, as for a reference or a teacher.
    """

    def __init__(
        self, config: TrainerConfig, *, critic: bool = False, frozen: bool = False
    ) -> None:
        join(config.layout)
        spec = together(lambda: find_policy(config))
        self._network = _build(spec, config, frozen, critic=critic)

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
            if not network.is_critic:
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
        column = batch.new_column().to(network.ranks.device)
        plan = plan_batch(batch, network.spec, network.config, network.ranks)
        finish = TokenLoss(network, loss, sample_terms, column)
        load = network.accumulate(plan.micro_batches, finish)
        return PassResult(finish.sums(), merge_disjoint(column), plan.metrics | load)

    def optimizer_step(self) -> float:
        """Clip the gradient, apply it and forget it. Returns its norm before clipping.

        If the norm is not finite, the weights and the optimizer stay as they were.
        """
        network = trained_network_of(self)
        if not network.has_gradients:
            raise InputError("there is no gradient to apply; call forward_backward first")
        return network.step()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole tensors, under Hugging Face's names and with any adapter merged in.

        Every rank must read to the end.
        """
        network = self._network
        return stored_tensors(network.all_weights, network.spec, network.ranks)

    def save_model(self, folder: str | Path) -> None:
        """Write the model, its config and any tokenizer as a folder that `transformers` loads."""
        if self._network.is_critic:
            raise InputError("transformers has no class for a critic; save its weights() instead")
        write_folder(Path(folder).expanduser(), "model", _model_files(self._network))

    def save_adapter(self, folder: str | Path) -> None:
        """Write the LoRA adapter as a folder that `peft` loads."""
        network = trained_network_of(self)
        if network.spec.adapter is None or network.is_critic:
            raise InputError("only a policy with lora.rank or lora.adapter has an adapter to save")
        write_folder(Path(folder).expanduser(), "model", _adapter_files(network))


def model_files(policy: Learner) -> dict[str, Files]:
    """This rank's share of the folders that a run keeps of its policy, by their names there."""
    network = network_of(policy)
    folders = {"hf": _model_files(network)}
    return folders | ({"adapter": _adapter_files(network)} if network.spec.adapter else {})


def _model_files(network: Network) -> Files:
    return export.model_files(network.all_weights, network.spec, network.ranks)


def _adapter_files(network: Network) -> Files:
    name, folder = network.config.model, Path(network.config.model).expanduser()
    base_model = str(folder.absolute()) if folder.is_dir() else name
    return export.adapter_files(network.all_weights, network.spec, network.ranks, base_model)


def learner_for(spec: ModelSpec, config: TrainerConfig, *, frozen: bool = False) -> Learner:
    """A learner of a model that has been found and checked already."""
    return _around(_build(spec, config, frozen))


def critic_for(policy: Learner) -> Learner:
    """With LoRA it has its own adapter and head, on the policy's frozen weights."""
    beside = network_of(policy)
    return _around(_build(beside.spec, beside.config, False, critic=True, beside=beside))


def reference_for(policy: Learner, spec: ModelSpec) -> Learner:
    """The frozen model `spec`. If that is the policy's own, it is the policy as the run began."""
    network = network_of(policy)
    beside = network if spec is network.spec else None
    return _around(_build(spec, network.config, True, beside=beside))


def _build(spec: ModelSpec, config: TrainerConfig, frozen: bool, **role: Any) -> Network:
    ranks = join(config.layout)
    if spec.experts and not ranks.has_whole_experts:
        raise InputError(
            "Megatron's process groups in this job cut each expert over TP; make them with "
            "expert_tensor_parallel_size=1"
        )
    with without_notices():
        return (Network if frozen else TrainedNetwork)(spec, config, ranks, **role)


def _around(network: Network) -> Learner:
    learner = object.__new__(Learner)
    vars(learner).update(_network=network)
    return learner


def network_of(learner: Learner) -> Network:
    """The package's own way behind a learner, for sampling and checkpoints."""
    return learner._network  # noqa: SLF001 (this module's class)


def trained_network_of(learner: Learner) -> TrainedNetwork:
    network = network_of(learner)
    if not isinstance(network, TrainedNetwork):
        raise InputError("this Learner is frozen, so it has no gradients and no optimizer")
    return network
