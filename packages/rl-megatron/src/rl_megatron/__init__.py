"""A PPO step and trainer on Megatron Core."""

import importlib
from typing import TYPE_CHECKING, Any

from rl_megatron._algorithm.base import BaseAlgorithm
from rl_megatron._config import (
    Algorithm,
    Data,
    Images,
    Layout,
    Lora,
    Optimizer,
    RunConfig,
    Sampling,
    TrainerConfig,
)
from rl_megatron._config.data import HubDataset, Source
from rl_megatron._config.files import load_config
from rl_megatron._config.needs import Needs
from rl_megatron._data.rollouts import read_rollouts
from rl_megatron._data.sample import Sample
from rl_megatron._errors import InputError, RunError
from rl_megatron._families.family import Family
from rl_megatron._generate.interface import Answer, Generator, Request, Sampler

if TYPE_CHECKING:
    from rl_megatron._algorithm.learner import Learner
    from rl_megatron._algorithm.losses import LossInputs
    from rl_megatron._algorithm.update import MiniBatch, Update
    from rl_megatron._commands.remote import Pending, RemoteLearner, RemoteTrainer, launch
    from rl_megatron._commands.step import step
    from rl_megatron._commands.train import train
    from rl_megatron._learner.learner import PassResult
    from rl_megatron._learner.token_loss import Outputs
    from rl_megatron._logs.loggers import Logger
    from rl_megatron._run.trainer import Trainer

__all__ = [
    "Algorithm",
    "Answer",
    "BaseAlgorithm",
    "Data",
    "Family",
    "Generator",
    "HubDataset",
    "Images",
    "InputError",
    "Layout",
    "Learner",
    "Logger",
    "Lora",
    "LossInputs",
    "MiniBatch",
    "Needs",
    "Optimizer",
    "Outputs",
    "PassResult",
    "Pending",
    "RemoteLearner",
    "RemoteTrainer",
    "Request",
    "RunConfig",
    "RunError",
    "Sample",
    "Sampler",
    "Sampling",
    "Source",
    "Trainer",
    "TrainerConfig",
    "Update",
    "launch",
    "load_config",
    "read_rollouts",
    "step",
    "train",
]

# These need torch, which takes seconds to import; a misspelt flag should not wait for it.
_SLOW = {
    "Learner": "_algorithm.learner",
    "Logger": "_logs.loggers",
    "LossInputs": "_algorithm.losses",
    "MiniBatch": "_algorithm.update",
    "Outputs": "_learner.token_loss",
    "PassResult": "_learner.learner",
    "Pending": "_commands.remote",
    "RemoteLearner": "_commands.remote",
    "RemoteTrainer": "_commands.remote",
    "Trainer": "_run.trainer",
    "Update": "_algorithm.update",
    "launch": "_commands.remote",
    "step": "_commands.step",
    "train": "_commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _SLOW:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_SLOW[name]}"), name)
