"""The ranks' side of `launch`: the `Trainer` that they keep between a script's calls."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from rl_megatron._algorithm.learner import Learner
from rl_megatron._algorithm.losses import CustomLoss
from rl_megatron._config import TrainerConfig
from rl_megatron._dist.agree import together
from rl_megatron._dist.rank_process import scratch_folder
from rl_megatron._dist.shipping import Shipment
from rl_megatron._run.trainer import Trainer

T = TypeVar("T")

_trainer: list[Trainer] = []
_readings: dict[str, Iterator[tuple[str, Tensor]]] = {}


def build(config: TrainerConfig, loss: CustomLoss | None, shipment: Shipment) -> list[str]:
    """Returns the roles of the learners beside the policy."""

    def with_its_code() -> TrainerConfig:
        if shipment.is_here():
            return config
        shipment.write(scratch_folder())
        return shipment.applied(config, scratch_folder())

    trainer = Trainer(together(with_its_code), loss=loss)
    _trainer.append(trainer)
    return [role for role in ("critic", "reference", "teacher") if getattr(trainer, role)]


def apply(role: str | None, function: Callable[[Any], T]) -> T:
    """Call it with that learner, or with the trainer."""
    (trainer,) = _trainer
    return function(trainer if role is None else getattr(trainer, role))


def next_weight(reading: str, learner: Learner) -> tuple[str, Tensor] | None:
    """All ranks take each step together, so a script that stops early leaves none waiting."""
    if reading not in _readings:
        _readings[reading] = learner.weights()
    if (weight := next(_readings[reading], None)) is None:
        del _readings[reading]
    return weight


def all_weights(learner: Learner) -> list[tuple[str, Tensor]]:
    """They leave the device one by one, as it may not have room for all."""
    return [(name, x.to("cpu", copy=True)) for name, x in learner.weights() if not dist.get_rank()]
