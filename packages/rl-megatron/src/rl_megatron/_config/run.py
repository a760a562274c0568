"""The settings of a whole run."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, model_validator

from rl_megatron._config.algorithm import Algorithm, needs_of
from rl_megatron._config.data import Data
from rl_megatron._config.sampling import Sampling
from rl_megatron._config.section import Count, NonNegative, Whole, names_code
from rl_megatron._config.trainer import TrainerConfig

DASHBOARDS = ("wandb", "mlflow")


def _check_logger(name: str) -> str:
    if name not in DASHBOARDS and not names_code(name):
        raise ValueError(f"{name!r} is not {', '.join(DASHBOARDS)} or of the form 'file.py:name'")
    return name


class RunConfig(TrainerConfig):
    """A whole run of `train`: sample, score, update, repeat."""

    out: Path
    steps: Count
    eval_every: Count = 10
    save_every: Count = 50
    data: Data
    sampling: Sampling = Sampling()
    save_rollouts: bool = False
    loggers: tuple[Annotated[str, AfterValidator(_check_logger)], ...] = ()
    keep_last: Count = 1
    keep_every: Count | None = None
    keep_best: Whole = 0
    eval_answers: Annotated[Count, Field(le=65_536)] = 1
    eval_temperature: NonNegative | None = None
    eval_pass_reward: float = 1.0
    max_restarts: Whole = 0

    @model_validator(mode="after")
    def _correct_off_policy_tokens(self) -> "RunConfig":
        is_off_policy = self.sampling.is_off_policy and needs_of(self.algorithm).samples
        if is_off_policy and "correction" not in self.algorithm.model_fields_set:
            # Past `frozen`: pydantic ignores a new object that a validator returns to `__init__`.
            vars(self)["algorithm"] = self.algorithm.model_copy(update={"correction": "truncate"})
        return self

    @model_validator(mode="after")
    def _settings_agree(self) -> "RunConfig":
        name = self.algorithm.name
        needs = needs_of(self.algorithm)
        if self.keep_best and (not self.data.has_held_out or not needs.samples):
            raise ValueError(
                "keep_best ranks checkpoints by their held-out reward, "
                + ("so it needs data.eval_prompts" if needs.samples else f"and {name} has none")
            )
        for key in ("dynamic", "overlong_tokens"):
            if getattr(self.sampling, key) and not needs.rewards:
                raise ValueError(f"sampling.{key} works on rewards, which {name} does not use")
        return self


def only_sampling(config: RunConfig) -> RunConfig:
    """For a command that trains nothing, and draws from the built-in engine."""
    # A critic stays, since a checkpoint loads only whole.
    algorithm = Algorithm(name="ppo" if config.algorithm.has_critic else "grpo")
    # A run's servers may still be serving that run, so they are left alone.
    sampling = config.sampling.model_copy(update={"engine": "built-in"})
    return config.model_copy(update={"algorithm": algorithm, "sampling": sampling})


def needs_undo_copy(config: TrainerConfig) -> bool:
    """Whether an update goes on with weights that it has changed, and so can fail after that."""
    algorithm = config.algorithm
    return names_code(algorithm.name) or algorithm.epochs * algorithm.mini_batches > 1


def uses_reward(config: RunConfig) -> bool:
    """Whether `data.reward` counts. Where none is needed, it does only if it is written."""
    data = config.data
    needs = needs_of(config.algorithm)
    is_needed = needs.rewards or (needs.samples and data.has_held_out)
    has_own_scores = any((data.env, data.agent, data.agent_command, data.reward_model))
    return (is_needed and not has_own_scores) or "reward" in data.model_fields_set
