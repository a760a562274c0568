"""The settings of an update."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from rl_megatron._config.algorithm import Algorithm
from rl_megatron._config.layout import Layout
from rl_megatron._config.lora import Lora
from rl_megatron._config.optimizer import Optimizer
from rl_megatron._config.section import (
    CodeName,
    Count,
    ModelName,
    NonNegative,
    Positive,
    Section,
    Whole,
)


class TrainerConfig(Section):
    """The settings of a `Trainer` or a `Learner`: all that an update depends on, but its data."""

    model: Annotated[ModelName, Field(min_length=1)]
    reference_model: ModelName | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    temperature: Positive = 1.0
    seed: Whole = 0
    exact: bool = False
    exact_chunk: Count = 256
    layout: Layout = Layout()
    algorithm: Algorithm = Algorithm()
    optimizer: Optimizer = Optimizer()
    family: CodeName | None = None
    exact_tree_tokens: Whole = 2048
    lora: Lora = Lora()
    expert_balance_coef: NonNegative = 0.0
    teacher_model: ModelName | None = None

    @model_validator(mode="after")
    def _distill_has_a_teacher(self) -> "TrainerConfig":
        if self.algorithm.name == "distill" and not self.teacher_model:
            raise ValueError("distill needs teacher_model, a Hugging Face folder or hub name")
        return self
