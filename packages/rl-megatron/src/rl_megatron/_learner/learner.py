"""The `Learner`: forward, forward and backward, and an optimizer step, at any layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

import rl_ppo_fused
from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._batch.plan import plan_batch
from rl_megatron._batch.token_batch import accept
from rl_megatron._config import TrainerConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import merge_disjoint, together
from rl_megatron._dist.quiet import without_notices
from rl_megatron._dist.ranks import join
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_model
from rl_megatron._families.spec import ModelSpec
from rl_megatron._learner.network import Network, TrainedNetwork
from rl_megatron._learner.token_loss import Loss, SampleTerms, TokenLoss
from rl_megatron._model.hf_files import save_model, whole_weights


@dataclass(frozen=True)
class PassResult:
    """What `Learner.forward_backward` found. Every rank gets the same.

    Attributes:
        sums: The sum over all trained tokens of `"loss"`, and of whatever else the loss reported.
        scores: What `Learner.forward` would have returned.
        plan: Numbers that describe the plan: `"balance"` and `"tokens_saved"`.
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
        spec = together(lambda: find_model(config.model, "--model", config))
        self._network = _build(spec, config, critic, frozen)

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
        network.accumulate(plan.micro_batches, finish)
        return PassResult(finish.sums(), merge_disjoint(column), dict(plan.metrics))

    def optimizer_step(self) -> float:
        """Clip the gradient, apply it and forget it. Returns its norm before clipping.

        If the norm is not finite, the weights and the optimizer stay as they were.
        """
        network = trained_network_of(self)
        if not network.has_gradients:
            raise InputError("there is no gradient to apply; call forward_backward first")
        return network.step()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole tensors, under Hugging Face's names. Every rank must read to the end."""
        return whole_weights(self._network.weights, self._network.ranks)

    def save_model(self, folder: str | Path) -> None:
        """Write the model, its config and any tokenizer as a folder that `transformers` loads."""
        network = self._network
        if network.is_critic:
            raise InputError("transformers has no class for a critic; save its weights() instead")
        save_model(network.weights, network.spec, network.ranks, Path(folder).expanduser())


def learner_for(
    spec: ModelSpec, config: TrainerConfig, *, critic: bool = False, frozen: bool = False
) -> Learner:
    """A learner of a model that has been found and checked already."""
    return _around(_build(spec, config, critic, frozen))


def reference_for(policy: Learner, spec: ModelSpec) -> Learner:
    """The frozen model `spec`. If that is the policy's own, it is the policy as the run began."""
    return learner_for(spec, network_of(policy).config, frozen=True)


def _build(spec: ModelSpec, config: TrainerConfig, critic: bool, frozen: bool) -> Network:
    ranks, kind = join(config.layout), Network if frozen else TrainedNetwork
    with without_notices():
        return kind(spec, config, ranks, critic=critic)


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
