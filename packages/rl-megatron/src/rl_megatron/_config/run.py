"""The settings of a whole run."""

from pathlib import Path

from pydantic import model_validator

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

    @model_validator(mode="after")
    def _correct_for_a_lag(self) -> "RunConfig":
        if self.sampling.lag and "correction" not in self.algorithm.model_fields_set:
            vars(self)["algorithm"] = self.algorithm.model_copy(update={"correction": "truncate"})
        return self
