"""Megatron's optimizer around an Adam whose state we can shard, save and keep exact."""

import inspect
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rl_megatron._config import TrainerConfig, portable
from rl_megatron._config.optimizer import rate
from rl_megatron._dist import cpu, heap
from rl_megatron._dist.megatron import OptimizerConfig, get_megatron_optimizer
from rl_megatron._model import kernels
from rl_megatron._model.arithmetic import Arithmetic, main_grad
from rl_megatron._model.weights import Weight

STATE = ("master", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Shard:
    """This rank's flat float32 state for the elements `span` of a parameter; perhaps none."""

    weight: Weight
    span: slice
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor

    @property
    def grad(self) -> Tensor:
        return main_grad(self.weight.param).view(-1)[self.span]


class ShardedAdam:
    """Megatron keeps the master weights and shards them; `_Adam` stands where Apex's would.

    Attributes:
        lr: The rate of the last step.
        follower: An optimizer whose steps are held back, and applied with the next of this one.
        holds_back: Whether it is such an optimizer.
        has_held_step: Whether its gradient is yet to be applied.
    """

    def __init__(
        self,
        stages: Sequence[Any],
        weights: Sequence[Weight],
        arithmetic: Arithmetic,
        config: TrainerConfig,
        lr: float,
    ) -> None:
        self._weights = weights
        self._arithmetic = arithmetic
        self._full_rate = lr
        self._settings = config.optimizer
        self.is_sharded = config.layout.distributed_optimizer
        with cpu.cuda_tensor_methods(), _without_dynamo():
            self._megatron = get_megatron_optimizer(
                OptimizerConfig(
                    lr=lr,
                    bf16=config.dtype == "bfloat16",
                    params_dtype=getattr(torch, config.dtype),
                    use_distributed_optimizer=self.is_sharded,
                ),
                list(stages),
            )
        self.steps = 0
        self.lr = 0.0
        self.follower: ShardedAdam | None = None
        self.holds_back = False
        self.has_held_step = False
        self._has_moments = False  # they take no memory until they are first written
        self._adams = []
        # Megatron makes one optimizer for each kind of replica: a second for experts.
        shards = {x.weight.param: x for x in _shards([(weight, slice(0, 0)) for weight in weights])}
        for inner in self._megatron.chained_optimizers:
            if inner.optimizer is None:  # a rank may own nothing of a small model
                continue
            spans = self._spans(inner)
            own = _shards([(x, spans[x.param]) for x in weights if x.param in spans])
            shards |= {shard.weight.param: shard for shard in own}
            inner.optimizer = _Adam(own, inner.optimizer.param_groups, config)
            self._adams.append(inner.optimizer)
        self.shards = list(shards.values())
        for shard in self.shards:
            if self.is_sharded or shard.weight.replicas.rank() == 0:
                shard.weight.owned = shard.span

    def step(self, lr: float | None = None) -> float:
        """Clip and update, at `lr` or else at the schedule's rate.

        Returns the norm before clipping. If that is not finite, nothing has changed.
        """
        settings = self._settings
        norm = self._arithmetic.gradient_norm(self._weights)
        if self.follower is not None:
            self.follower.apply_held_step()
        if not math.isfinite(norm):
            return norm
        is_clipped = 0 < settings.max_grad_norm < norm + 1e-6
        self.steps += 1
        self.lr = self._full_rate * rate(settings, self.steps) if lr is None else lr
        for adam in self._adams:
            adam.steps = self.steps
            adam.grad_scale = settings.max_grad_norm / (norm + 1e-6) if is_clipped else 1.0
            adam.lr = self.lr
        self.has_held_step = True
        if not self.holds_back:
            self.apply_held_step()
        return norm

    def apply_held_step(self) -> None:
        if self.has_held_step:
            self.has_held_step = False
            if not self._has_moments:
                heap.release()  # which makes room for them
                self._has_moments = True
            self._megatron.step_with_ready_grads()

    def drop_held_step(self) -> None:
        self.steps -= self.has_held_step
        self.has_held_step = False

    def _spans(self, inner: Any) -> dict[Tensor, slice]:
        """The parameters that one of Megatron's optimizers updates here, and which elements."""
        if self.is_sharded:
            ranges = {
                param: inner._get_model_param_range_map(param)["param"]  # noqa: SLF001 (Megatron's)
                for param in inner.model_param_gbuf_map
            }
            return {param: slice(owned.start, owned.end) for param, owned in ranges.items()}
        masters = set(inner.get_parameters())
        params = (weight.param for weight in self._weights)
        return {p: slice(0, p.numel()) for p in params if getattr(p, "main_param", p) in masters}


def _without_dynamo() -> AbstractContextManager[Any]:
    """Megatron builds torch's Adam, which we replace. That alone would import torch's compiler."""
    plain = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    return mock.patch.object(torch.optim.Optimizer, "add_param_group", plain)


def _shards(spans: Sequence[tuple[Weight, slice]]) -> list[Shard]:
    masters = [_master(weight.param, span) for weight, span in spans]
    states = zip(masters, heap.zeros_like(masters), heap.zeros_like(masters), strict=True)
    return [Shard(*owned, *state) for owned, state in zip(spans, states, strict=True)]


def _master(param: Tensor, span: slice) -> Tensor:
    if param.dtype == torch.float32 or span.start == span.stop:
        return param.detach().view(-1)[span].float()
    return vars(param)["main_param"].detach().view(-1)


class _Adam:
    def __init__(self, shards: Sequence[Shard], param_groups: Any, config: TrainerConfig) -> None:
        self._shards = [shard for shard in shards if len(shard.master)]
        self._settings = config.optimizer
        self.param_groups = param_groups
        # `ShardedAdam` sets these before each step.
        self.steps = 0
        self.lr = 0.0
        self.grad_scale = 1.0

    def step(self) -> None:
        beta1, beta2 = map(float, self._settings.betas)
        for shard in self._shards:
            decay = self._settings.weight_decay if shard.weight.decays else 0.0
            step = kernels.AdamStep(
                grad_scale=self.grad_scale,
                beta1=beta1,
                gain1=1 - beta1,
                beta2=beta2,
                gain2=1 - beta2,
                rate=self.lr / (1 - portable.power(beta1, self.steps)),
                unbias=1 / math.sqrt(1 - portable.power(beta2, self.steps)),
                eps=float(self._settings.eps),
                keep=1.0 - self.lr * decay,
            )
            kernels.adam(shard.master, shard.grad, shard.exp_avg, shard.exp_avg_sq, step)
