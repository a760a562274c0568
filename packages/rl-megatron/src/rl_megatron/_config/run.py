"""The settings of a whole run."""

from pathlib import Path

from rl_megatron._config.data import Data
from rl_megatron._config.sampling import Sampling
from rl_megatron._config.section import CodeName, Count
from rl_megatron._config.trainer import TrainerConfig


class RunConfig(TrainerConfig):
    """A whole run of `train`: sample, score, update, repeat."""

    out: Path
    steps: Count
    eval_every: Count = 10
    save_every: Count = 50
    data: Data
    sampling: Sampling = Sampling()
    save_rollouts: bool = False
    loggers: tuple[CodeName, ...] = ()
