"""Typed settings. Nothing here imports torch, so a mistake is reported at once."""

from rl_megatron._config.algorithm import PRESETS, Algorithm
from rl_megatron._config.data import Data
from rl_megatron._config.images import Images
from rl_megatron._config.layout import Layout
from rl_megatron._config.lora import Lora
from rl_megatron._config.optimizer import Optimizer
from rl_megatron._config.run import RunConfig
from rl_megatron._config.sampling import Sampling
from rl_megatron._config.trainer import TrainerConfig

__all__ = [
    "PRESETS",
    "Algorithm",
    "Data",
    "Images",
    "Layout",
    "Lora",
    "Optimizer",
    "RunConfig",
    "Sampling",
    "TrainerConfig",
]
