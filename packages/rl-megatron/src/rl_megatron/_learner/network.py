"""What stands behind a `Learner`: this rank's stages of a model, on Megatron's schedule."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor

from rl_megatron._batch.budget import state_bytes, token_bytes
from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._config import TrainerConfig
from rl_megatron._dist import heap
from rl_megatron._dist.agree import together
from rl_megatron._dist.megatron import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    PackedSeqParams,
    get_forward_backward_func,
    tensor_parallel,
)
from rl_megatron._dist.notices import warn_once
from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.generic_limits import LIMITS
from rl_megatron._families.spec import ModelSpec
from rl_megatron._learner.expert_load import ExpertLoad
from rl_megatron._learner.gradients import GradientReducer
from rl_megatron._learner.optimizer import ShardedAdam
from rl_megatron._learner.vision import RowImages, Vision
from rl_megatron._model.arithmetic import Arithmetic, main_grad
from rl_megatron._model.build import build_stages
from rl_megatron._model.carried import CarriedTensors
from rl_megatron._model.exact import ExactArithmetic
from rl_megatron._model.generic import GenericDecoder
from rl_megatron._model.hf_files import load_weights
from rl_megatron._model.ops import Binding, RankOps
from rl_megatron._model.packed_head import with_unpacking
from rl_megatron._model.row import Row
from rl_megatron._model.stored import constant_checksums
from rl_megatron._model.weights import Weight, WeightMaker
from rl_megatron._model.without_blas import (
    AmxArithmetic,
    ArithmeticWithoutBlas,
    has_amx,
    is_blas_slow,
)

# From a micro-batch and its trained tokens' outputs, on the last stage, to their summed loss.
Finish = Callable[[MicroBatch, Tensor], Tensor | None]


def _arithmetic(spec: ModelSpec, config: TrainerConfig, ranks: Ranks) -> Arithmetic:
    if config.exact:
        return ExactArithmetic(ranks, spec.leaves, config.exact_chunk)
    if ranks.device.type == "cpu" and is_blas_slow():
        return ArithmeticWithoutBlas(ranks)
    if ranks.device.type == "cpu" and config.dtype == "bfloat16" and has_amx():
        return AmxArithmetic(ranks)
    return Arithmetic(ranks)


class Network:
    """A frozen model. A policy gives hidden states, and a critic or a scorer gives values.

    Args:
        beside: A network of the same model, whose frozen weights this one uses too.

    Attributes:
        weights: Those that it trains.
    """

    trains = False
    # All in this process, which give up their memory while servers use the same devices.
    alive: ClassVar["weakref.WeakSet[Network]"] = weakref.WeakSet()

    def __init__(
        self,
        spec: ModelSpec,
        config: TrainerConfig,
        ranks: Ranks,
        *,
        critic: bool = False,
        beside: "Network | None" = None,
    ) -> None:
        self.alive.add(self)
        self.spec = spec
        self.config = config
        self.ranks = ranks
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.is_critic = critic
        self.is_scorer = spec.classifier is not None and not critic
        self.gives_values = critic or self.is_scorer
        self.arithmetic = _arithmetic(spec, config, ranks)
        if ranks.device.type == "cuda" and config.dtype == "float32":
            warn_once('float32 products use no tensor cores; dtype = "bfloat16" is far faster')
        lender = beside.all_weights if beside else ()
        make = WeightMaker(spec, ranks, self.dtype, self.trains, lender)
        self.binding = Binding(make, self.arithmetic)
        with self._on_huge_pages():
            self.stages = build_stages(self.binding, config, critic=critic)
        self._scheduled: list[Any] = self.stages
        self.all_weights: list[Weight] = make.weights
        self.weights = [weight for weight in make.weights if weight.param.requires_grad]
        together(lambda: load_weights(self.all_weights, spec, config.seed))
        self.generic: GenericDecoder | None = None
        if spec.is_generic:
            warn_once(LIMITS, spec.family.architecture)
            self.generic = generic = self.stages[0].embedding.generic
            together(lambda: generic.load(self.all_weights, self.dtype))
        trains_tower = config.images.train_tower
        # Networks with one frozen tower share its features too.
        self.vision: Vision = Vision(self.binding, self.stages, trains=self.trains and trains_tower)
        if beside and not trains_tower:
            self.vision = beside.vision
        self.carried: CarriedTensors = beside.carried if beside else CarriedTensors(spec)

    def score(self, micro_batches: Sequence[MicroBatch], finish: Finish) -> None:
        with torch.no_grad():
            self._run_schedule(micro_batches, finish)

    def head(self, trained_bounds: Sequence[int]) -> dict[str, Any]:
        """The output layer, as rl-ppo-fused takes it."""
        weight = self.stages[-1].output_layer.weight
        head = self.spec.model.head
        order = self.arithmetic.head_order(weight, trained_bounds)
        if self.spec.model.output in self.spec.packed:
            table = self.binding.weights[self.spec.model.output]
            order = with_unpacking(order, table, self.ranks.tp.size())
        return {
            "weight": weight,
            "group": self.ranks.tp,
            "order": order,
            "logit_scale": head.logit_scale,
            "soft_cap": head.logit_cap,
            **(self.generic.head_arguments() if self.generic else {}),
        }

    def head_arguments(self, batch: MicroBatch) -> dict[str, Any]:
        """What rl-ppo-fused needs, beside the hidden states, to score a micro-batch."""
        return self.head(batch.trained_bounds) | {
            "targets": batch.targets,
            "temperature": self.config.temperature,
            "keep_mask": batch.kept,
            "validate": False,  # the samples are checked, and this would wait for the device
            "vocab_size": self.spec.vocab_size if batch.vocab_sizes is None else batch.vocab_sizes,
        }

    def _on_huge_pages(self) -> AbstractContextManager[None]:
        """For making the weights, or their gradients and masters: at most half of the state."""
        return heap.reserving(state_bytes(self.spec) // 2 // self.ranks.model.size())

    def _ops(
        self,
        batch: MicroBatch,
        images: RowImages,
        load: ExpertLoad | None,
        auxiliary: Tensor | None,
    ) -> RankOps:
        row = Row(
            self.ranks,
            len(batch.positions),
            batch.attend,
            chunks=batch.chunks if self.config.exact and torch.is_grad_enabled() else None,
            routed=batch.routed if self.spec.is_policy else None,
            uses=None if load is None else batch.uses,
            auxiliary_gradient=auxiliary,
            loads={} if load is None else load.new_row(),
            images=images.pieces,
            recurrence=batch.packing,
        )
        positions = batch.positions if images.positions is None else images.positions
        return RankOps(self.binding, row, positions)

    def _run_schedule(
        self,
        micro_batches: Sequence[MicroBatch],
        finish: Finish,
        load: ExpertLoad | None = None,
        auxiliary: Tensor | None = None,
    ) -> None:
        spent: list[Tensor] = []
        images = dict(zip(micro_batches, self.vision.for_pass(micro_batches), strict=True))

        def forward_step(batches: Iterator[MicroBatch], stage: Any) -> tuple[Tensor, Callable]:
            # Megatron still holds the last loss. Its graph's nodes would keep the freed activations
            # apart on the heap, in gaps that the new ones just fail to fit.
            while spent:
                spent.pop().detach_()
            batch = next(batches)
            # Megatron hands this object to every layer, and to its recomputation.
            packed = PackedSeqParams()
            ops = packed.ops = self._ops(batch, images[batch], load, auxiliary)
            output = stage(batch.tokens[None], ops, None, packed_seq_params=packed)
            return output, lambda output: last_stage(batch, ops, output)

        def last_stage(batch: MicroBatch, ops: RankOps, output: Tensor) -> tuple[Any, ...]:
            output = self.stages[-1].output_layer.block.forward(output.squeeze(0), ops)
            # Every TP rank goes on to the same loss, so the backward only keeps its own share.
            gather = tensor_parallel.gather_from_sequence_parallel_region
            tokens = gather(output, False, self.ranks.tp)
            loss = finish(batch, batch.take_trained(tokens))
            unused_count = output.new_zeros((), dtype=torch.int32)
            loss = output.new_zeros(()) if loss is None else loss.clone()
            if self.ranks.pp.size() == 1:  # then its backward comes before the next forward
                spent.append(loss)
            return loss, unused_count, {}

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(micro_batches) for _ in self._scheduled],
            model=self._scheduled,
            num_microbatches=len(micro_batches),
            # Stages tell each other their shapes, so any length that divides will do.
            seq_length=self.ranks.cp.size() * self.ranks.tp.size(),
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
        )


class TrainedNetwork(Network):
    """A model with Megatron's gradient buffers and optimizer."""

    trains = True

    def __init__(self, spec: ModelSpec, config: TrainerConfig, ranks: Ranks, **role: Any) -> None:
        super().__init__(spec, config, ranks, **role)
        # Both are read now, as the model's folder may be gone by the time of a save.
        together(lambda: self.carried.own)
        # No checkpoint holds the constants, so a resume must find the same ones.
        self.constant_checksums = together(lambda: constant_checksums(spec))
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=config.layout.distributed_optimizer,
        )
        lr = config.optimizer.critic_lr if self.is_critic else config.optimizer.lr
        with self._on_huge_pages():
            self._scheduled = [
                DistributedDataParallel(stage.config, buffers, stage) for stage in self.stages
            ]
            self.optimizer = ShardedAdam(self._scheduled, self.weights, self.arithmetic, config, lr)
        has_head = self.stages[-1].post_process and not (spec.model.head.tied or self.gives_values)
        head = self.stages[-1].output_layer.weight if has_head else None
        self._reducer = GradientReducer(
            self.weights, self.arithmetic, head, sharded=self.optimizer.is_sharded
        )
        self.has_gradients = False
        self._is_settled = True  # unless a gradient is under way, or was given up
        # Called on every rank after a step that was skipped, while the gradient is still there.
        self.on_skip: Callable[[], None] = lambda: None
        # For `replay`. The first two get some tokens' `Outputs`, on the ranks that hold results,
        # with their losses, or with the derivatives of their groups' losses. The last is called on
        # every rank once a step's gradient is whole.
        self.on_losses: Callable[[Any, Tensor], None] = lambda outputs, losses: None
        self.on_slopes: Callable[[Any, Tensor], None] = lambda outputs, slopes: None
        self.on_gradient: Callable[[], None] = lambda: None

    def accumulate(self, micro_batches: Sequence[MicroBatch], finish: Finish) -> dict[str, float]:
        """Add the gradient of this rank's summed losses to those since the last `step`.

        Returns the experts' load, if there are any.
        """
        is_first = not self.has_gradients
        if is_first and not self._is_settled:
            self.arithmetic.forget_gradients()
        self.has_gradients = True
        self._is_settled = False
        for stage in self._scheduled if is_first else ():
            stage.zero_grad_buffer()
        load = ExpertLoad(self.spec, self.ranks.device) if self.spec.experts else None
        auxiliary = None
        if self.config.expert_balance_coef and self.spec.experts:
            auxiliary = self._auxiliary_gradient(micro_batches)
        tokens = max(len(batch.positions) for batch in micro_batches)
        activations = tokens * token_bytes(self.spec, self.config.dtype)
        with (
            heap.reserving(2 * activations // self.ranks.model.size()),  # with gaps between them
            self._reducer.during_pass(micro_batches, is_first=is_first),
            torch.enable_grad(),
        ):
            self._run_schedule(micro_batches, finish, load, auxiliary)
        self.vision.finish_pass(micro_batches)
        return {} if load is None else load.metrics()

    def step(self, lr: float | None = None) -> float:
        """One optimizer step on the sum of all ranks' gradients. Returns that sum's norm."""
        self.has_gradients = False
        self._reducer.finish()
        self._is_settled = True
        self.on_gradient()
        self.vision.weights_changed()
        if not math.isfinite(norm := self.optimizer.step(lr)):
            self.on_skip()
        return norm

    def release_gradients(self) -> None:
        """Give back a CPU's memory of a gradient that has been applied, until the next pass."""
        if not (self.has_gradients or self.optimizer.has_held_step):
            # Megatron keeps them in a few buffers.
            for buffer in {main_grad(weight.param).untyped_storage() for weight in self.weights}:
                heap.discard(buffer)

    def _auxiliary_gradient(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """A pass of its own counts the whole batch first, or the loss would depend on its cuts."""
        load = ExpertLoad(self.spec, self.ranks.device)
        with torch.no_grad():
            self._run_schedule(micro_batches, lambda *_: None, load)
        return load.auxiliary_gradient(self.config.expert_balance_coef)
