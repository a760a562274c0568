"""Megatron's optimizer around an Adam whose state we can shard, save and keep exact."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rl_megatron import _cpu
from rl_megatron._config import TrainerConfig
from rl_megatron._megatron import OptimizerConfig, get_megatron_optimizer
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


class Optimizer:
    """Megatron keeps the master weights and shards them; `_Adam` stands where Apex's would."""

    def __init__(
        self,
        stages: Sequence[Any],
        weights: Sequence[Weight],
        arithmetic: Arithmetic,
        config: TrainerConfig,
        lr: float,
    ) -> None:
        self._weights, self._arithmetic, self._lr = weights, arithmetic, lr
        self._settings, self.is_sharded = config.optimizer, config.layout.distributed_optimizer
        with _cpu.cuda_tensor_methods():
            self._megatron = get_megatron_optimizer(
                OptimizerConfig(
                    lr=lr,
                    bf16=config.dtype == "bfloat16",
                    params_dtype=getattr(torch, config.dtype),
                    use_distributed_optimizer=self.is_sharded,
                ),
                list(stages),
            )
        (inner,) = self._megatron.chained_optimizers
        self.shards = [self._shard(inner, weight) for weight in weights]
        for shard in self.shards:
            if self.is_sharded or arithmetic.ranks.replicas.rank() == 0:
                shard.weight.owned = shard.span
        self.adam = _Adam(self.shards, config)
        if inner.optimizer is not None:  # a rank may own nothing of a small model
            self.adam.param_groups = inner.optimizer.param_groups
            inner.optimizer = self.adam

    def step(self) -> float:
        """Clip and update. Returns the norm before clipping; if not finite, nothing changed."""
        norm, settings = self._arithmetic.gradient_norm(self._weights), self._settings
        if not math.isfinite(norm):
            return norm
        if 0 < settings.max_grad_norm < norm + 1e-6:
            for shard in self.shards:
                shard.grad.mul_(settings.max_grad_norm / (norm + 1e-6))
        self.adam.steps += 1
        self.adam.lr = self._lr * min(1, self.adam.steps / max(1, settings.warmup_steps))
        self._megatron.step_with_ready_grads()
        return norm

    def _shard(self, inner: Any, weight: Weight) -> Shard:
        param = weight.param
        if not self.is_sharded:
            span, master = slice(0, param.numel()), getattr(param, "main_param", param)
        elif param in inner.model_param_gbuf_map:
            owned = inner._get_model_param_range_map(param)["param"]
            span = slice(owned.start, owned.end)
            is_master = param.dtype == torch.float32
            master = param.view(-1)[span] if is_master else vars(param)["main_param"]
        else:
            span, master = slice(0, 0), param.new_zeros(0, dtype=torch.float32)
        master = master.detach().view(-1)
        return Shard(weight, span, master, torch.zeros_like(master), torch.zeros_like(master))


class _Adam:
    def __init__(self, shards: Sequence[Shard], config: TrainerConfig) -> None:
        self._shards = [shard for shard in shards if len(shard.master)]
        self._settings, self._exact = config.optimizer, config.exact
        self.param_groups: list[dict[str, Any]] = []
        self.steps, self.lr = 0, 0.0

    def step(self) -> None:
        update = self._update_exactly if self._exact else self._update_fused
        for is_matrix, decay in ((True, self._settings.weight_decay), (False, 0.0)):
            update([s for s in self._shards if (s.weight.param.dim() == 2) == is_matrix], decay)

    def _update_fused(self, shards: list[Shard], decay: float) -> None:
        masters = [shard.master for shard in shards]
        adamw(
            masters,
            [shard.grad for shard in shards],
            [shard.exp_avg for shard in shards],
            [shard.exp_avg_sq for shard in shards],
            [],
            [master.new_full((), self.steps - 1) for master in masters],
            fused=True,
            amsgrad=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            lr=self.lr,
            weight_decay=decay,
            eps=self._settings.eps,
            maximize=False,
        )

    def _update_exactly(self, shards: list[Shard], decay: float) -> None:
        """One rounding an operation. Fused kernels round a shard's tail unlike its body."""
        beta1, beta2 = self._settings.betas
        rate, unbias = self.lr / (1 - beta1**self.steps), (1 - beta2**self.steps) ** -0.5
        for shard in shards:
            size = 1 << (26 if shard.master.is_cuda else 18)  # pieces that stay in a CPU's cache
            tensors = (shard.master, shard.grad, shard.exp_avg, shard.exp_avg_sq)
            for master, grad, mean, square in zip(*(t.split(size) for t in tensors), strict=True):
                mean.mul_(beta1).add_(grad * (1 - beta1))
                square.mul_(beta2).add_((grad * grad).mul_(1 - beta2))
                change = square.sqrt().mul_(unbias).add_(self._settings.eps)
                if decay:
                    master.mul_(1 - self.lr * decay)
                master.sub_(torch.div(mean, change, out=change).mul_(rate))
