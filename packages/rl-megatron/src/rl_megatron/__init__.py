"""A PPO step and trainer on Megatron Core."""

import importlib
from typing import TYPE_CHECKING, Any

from rl_megatron._config import (
    Algorithm,
    Data,
    Layout,
    Optimizer,
    RunConfig,
    Sampling,
    TrainerConfig,
)
from rl_megatron._config_file import load_config
from rl_megatron._data.rollouts import read_rollouts
from rl_megatron._data.sample import Sample
from rl_megatron._errors import InputError, RunError
from rl_megatron._sampler import Answer, Request, Sampler

if TYPE_CHECKING:
    from rl_megatron._loss import LossInputs
    from rl_megatron._step import step
    from rl_megatron._train import train
    from rl_megatron._trainer import Trainer

__all__ = [
    "Algorithm",
    "Answer",
    "Data",
    "InputError",
    "Layout",
    "LossInputs",
    "Optimizer",
    "Request",
    "RunConfig",
    "RunError",
    "Sample",
    "Sampler",
    "Sampling",
    "Trainer",
    "TrainerConfig",
    "load_config",
    "read_rollouts",
    "step",
    "train",
]

# These need torch, which takes seconds to import; a misspelt flag should not wait for it.
_SLOW = {"LossInputs": "_loss", "Trainer": "_trainer", "step": "_step", "train": "_train"}


def __getattr__(name: str) -> Any:
    if name not in _SLOW:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_SLOW[name]}"), name)
