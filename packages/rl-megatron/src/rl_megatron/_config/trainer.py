"""The settings of an update."""

from typing import Annotated, Literal

from pydantic import Field

from rl_megatron._config.algorithm import Algorithm
from rl_megatron._config.layout import Layout
from rl_megatron._config.section import CodeName, Count, Decay, NonNegative, Positive, Section


class Optimizer(Section):
    """Adam with decoupled weight decay. A `max_grad_norm` of 0 switches clipping off."""

    lr: NonNegative = 1e-6
    critic_lr: NonNegative = 1e-5
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative = 1.0
    warmup_steps: Annotated[int, Field(ge=0, strict=True)] = 0


class TrainerConfig(Section):
    """The settings of a `Trainer` or a `Learner`: all that an update depends on, but its data."""

    model: Annotated[str, Field(min_length=1)]
    reference_model: str | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    temperature: Positive = 1.0
    seed: Annotated[int, Field(ge=0, strict=True)] = 0
    exact: bool = False
    exact_chunk: Count = 256
    layout: Layout = Layout()
    algorithm: Algorithm = Algorithm()
    optimizer: Optimizer = Optimizer()
    family: CodeName | None = None
    exact_tree_tokens: Annotated[int, Field(ge=0, strict=True)] = 2048
