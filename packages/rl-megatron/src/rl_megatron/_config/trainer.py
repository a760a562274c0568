"""The settings of an update."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from rl_megatron._config.algorithm import Algorithm, needs_of
from rl_megatron._config.images import Images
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
    # A factory, since the algorithms' files cannot be loaded while this package is.
    algorithm: Algorithm = Field(default_factory=Algorithm)
    optimizer: Optimizer = Optimizer()
    family: CodeName | None = None
    exact_tree_tokens: Whole = 2048
    lora: Lora = Lora()
    expert_balance_coef: NonNegative = 0.0
    teacher_model: ModelName | None = None
    critic_model: ModelName | None = None
    images: Images = Images()

    @model_validator(mode="after")
    def _models_fit_the_algorithm(self) -> "TrainerConfig":
        if "teacher" in needs_of(self.algorithm).frozen and not self.teacher_model:
            name = self.algorithm.name
            raise ValueError(f"{name} needs teacher_model, a Hugging Face folder or hub name")
        if self.critic_model and not self.algorithm.has_critic:
            raise ValueError('critic_model needs a critic, which advantage = "gae" brings')
        return self

    @model_validator(mode="after")
    def _tower_can_be_trained(self) -> "TrainerConfig":
        if self.images.train_tower and self.exact:
            raise ValueError(
                "images.train_tower cannot be exact: the tower's gradient is added up in an order "
                "that follows the layout"
            )
        if self.images.train_tower and self.lora.is_on:
            raise ValueError("images.train_tower cannot go with LoRA, whose adapter has no tower")
        return self
