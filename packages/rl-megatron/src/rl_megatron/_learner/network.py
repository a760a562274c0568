"""What stands behind a `Learner`: this rank's stages of a model, on Megatron's schedule."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._config import TrainerConfig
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
from rl_megatron._families.spec import ModelSpec
from rl_megatron._learner.gradients import GradientReducer
from rl_megatron._learner.optimizer import ShardedAdam
from rl_megatron._model.arithmetic import Arithmetic, Chunks
from rl_megatron._model.build import build_stages
from rl_megatron._model.exact import ExactArithmetic
from rl_megatron._model.hf_files import load_weights
from rl_megatron._model.layers import Context, Row
from rl_megatron._model.rotary import Rotary
from rl_megatron._model.weights import map_weights

# From a micro-batch and its trained tokens' outputs, on the last stage, to their summed loss.
Finish = Callable[[MicroBatch, Tensor], Tensor | None]


class RowSource(Protocol):
    """Tokens for the layers: a micro-batch, or one step of the sampler."""

    @property
    def positions(self) -> Tensor: ...

    @property
    def chunks(self) -> Chunks: ...

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...


class Network:
    """A frozen model. A policy's outputs are hidden states, and a critic's are values."""

    def __init__(
        self, spec: ModelSpec, config: TrainerConfig, ranks: Ranks, *, critic: bool = False
    ) -> None:
        self.spec, self.config, self.ranks, self.is_critic = spec, config, ranks, critic
        self.math = (
            ExactArithmetic(ranks, spec.leaves, config.exact_chunk)
            if config.exact
            else Arithmetic(ranks)
        )
        if ranks.device.type == "cuda" and config.dtype == "float32":
            warn_once('float32 products use no tensor cores; dtype = "bfloat16" is far faster')
        self._context = Context(self.math, ranks.device)
        self._rotary = Rotary(spec, ranks.device)
        self.stages = build_stages(spec, config, ranks, self._context, critic=critic)
        self._scheduled: list[Any] = self.stages
        self.weights = map_weights(self.stages, spec, ranks)
        together(lambda: load_weights(self.weights, spec))

    def score(self, micro_batches: Sequence[MicroBatch], finish: Finish) -> None:
        with torch.no_grad():
            self._run_schedule(micro_batches, finish, forward_only=True)

    def start_row(self, batch: RowSource) -> PackedSeqParams:
        """Point the layers at these tokens. A stage takes the result as `packed_seq_params`."""
        params = PackedSeqParams()
        row = Row(batch.attend, self._rotary(batch.positions), batch.chunks)
        self._context.row = params.row = row
        return params

    def head(self, trained_bounds: Sequence[int]) -> dict[str, Any]:
        """The output layer, as rl-ppo-fused's `weight`, `group` and `order`."""
        weight = self.stages[-1].shared_embedding_or_output_weight()
        if not self.spec.tied:
            weight = self.stages[-1].output_layer.weight
        order = self.math.head_order(weight, trained_bounds)
        return {"weight": weight, "group": self.ranks.tp, "order": order}

    def head_arguments(self, batch: MicroBatch) -> dict[str, Any]:
        """What rl-ppo-fused needs, beside the hidden states, to score a micro-batch."""
        return self.head(batch.trained_bounds) | {
            "targets": batch.targets,
            "temperature": self.config.temperature,
            "keep_mask": batch.kept,
            "validate": False,  # the samples are checked, and this would wait for the device
            "vocab_size": self.spec.vocab_size if batch.vocab_sizes is None else batch.vocab_sizes,
        }

    def _run_schedule(
        self, micro_batches: Sequence[MicroBatch], finish: Finish, *, forward_only: bool
    ) -> None:
        def forward_step(batches: Iterator[MicroBatch], stage: Any) -> tuple[Tensor, Callable]:
            batch = next(batches)
            output = stage(batch.tokens[None], None, None, packed_seq_params=self.start_row(batch))
            return output, lambda output: last_stage(batch, output)

        def last_stage(batch: MicroBatch, output: Tensor) -> tuple[Tensor, Tensor, dict]:
            # Every TP rank goes on to the same loss, so the backward only keeps its own share.
            gather = tensor_parallel.gather_from_sequence_parallel_region
            tokens = gather(output.squeeze(0), False, self.ranks.tp)
            loss = finish(batch, batch.take_trained(tokens))
            unused_count = output.new_zeros((), dtype=torch.int32)
            return output.new_zeros(()) if loss is None else loss, unused_count, {}

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(micro_batches) for _ in self._scheduled],
            model=self._scheduled,
            num_microbatches=len(micro_batches),
            # Stages tell each other their shapes, so any length that divides will do.
            seq_length=self.ranks.cp.size() * self.ranks.tp.size(),
            micro_batch_size=1,
            forward_only=forward_only,
        )


class TrainedNetwork(Network):
    """A model with Megatron's gradient buffers and optimizer."""

    def __init__(
        self, spec: ModelSpec, config: TrainerConfig, ranks: Ranks, *, critic: bool = False
    ) -> None:
        super().__init__(spec, config, ranks, critic=critic)
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=config.layout.distributed_optimizer,
        )
        self._scheduled = [
            DistributedDataParallel(stage.config, buffers, stage) for stage in self.stages
        ]
        lr = config.optimizer.critic_lr if critic else config.optimizer.lr
        self.optimizer = ShardedAdam(self._scheduled, self.weights, self.math, config, lr)
        self._reducer = GradientReducer(
            self.weights, self.math, ranks, sharded=self.optimizer.is_sharded
        )
        self.has_gradients = False

    def accumulate(self, micro_batches: Sequence[MicroBatch], finish: Finish) -> None:
        """Add the gradient of this rank's summed losses to those since the last `step`."""
        is_first, self.has_gradients = not self.has_gradients, True
        for stage in self._scheduled if is_first else ():
            stage.zero_grad_buffer()
        with self._reducer.during_pass(micro_batches, is_first=is_first), torch.enable_grad():
            self._run_schedule(micro_batches, finish, forward_only=False)

    def step(self) -> float:
        """One optimizer step on the sum of all ranks' gradients. Returns that sum's norm."""
        self.has_gradients = False
        self._reducer.finish()
        return self.optimizer.step()
