"""Typed settings. Nothing here imports torch, so a mistake is reported at once."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1, strict=True)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]

# Each preset lists what it changes in Algorithm's defaults, which are GRPO's.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"advantage": "gae", "average": "token", "whiten": True},
    "dr_grpo": {"advantage": "centered", "average": "constant"},
    "dapo": {"average": "token", "clip_high": 0.28},
    "gspo": {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "average": "token", "clip_low": 1.0, "clip_high": 4.0},
    "rloo": {"advantage": "leave_one_out"},
    "reinforce_pp": {"advantage": "return", "average": "token", "whiten": True},
    "reinforce_pp_baseline": {"advantage": "centered", "average": "token", "whiten": True},
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Layout(Section):
    """How the work is spread over ranks. It sets speed and memory, never the result."""

    dp: Count = 1
    tp: Count = 1
    cp: Count = 1
    pp: Count = 1
    vpp: Count = 1
    max_tokens: Count = 2048
    distributed_optimizer: bool = False
    recompute: bool = False
    share_prompts: bool = True

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.cp * self.pp


class Algorithm(Section):
    """A preset, chosen by `name`, and any of its settings that should differ."""

    name: str = "grpo"
    advantage: Literal["normalized", "centered", "leave_one_out", "return", "gae"] = "normalized"
    whiten: bool = False
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    loss: Literal["clip", "gspo", "cispo"] = "clip"
    clip_low: Fraction = 0.2
    clip_high: NonNegative = 0.2
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    value_clip: Positive = 0.2
    average: Literal["token", "sample", "rollout", "prompt", "constant"] = "rollout"
    constant_length: Count = 1024
    kl_coef: NonNegative = 0.0
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    entropy_coef: NonNegative = 0.0
    epochs: Count = 1
    mini_batches: Count = 1
    correction: Literal["none", "truncate", "mask"] = "none"
    correction_level: Literal["token", "sequence"] = "token"
    correction_low: NonNegative = 0.0
    correction_high: Positive = 2.0

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        name = given.get("name", "grpo")
        if not isinstance(name, str) or name not in PRESETS:
            raise ValueError(f"there is no algorithm {name!r}; choose from {', '.join(PRESETS)}")
        return PRESETS[name] | given

    @model_validator(mode="after")
    def _settings_agree(self) -> "Algorithm":
        if self.correction_low > self.correction_high:
            raise ValueError("correction_low is above correction_high")
        if self.dual_clip is not None and self.loss != "clip":
            raise ValueError(f'dual_clip belongs to loss = "clip", not to {self.loss!r}')
        return self

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"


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
    """Everything that one update depends on."""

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


class Data(Section):
    """Where prompts come from and how answers are scored."""

    prompts: Path
    eval_prompts: Path | None = None
    prompt_key: str | None = None
    label_key: str | None = None
    reward: str = "exact"
    pattern: str | None = None
    chat_template: bool = True
    shuffle: bool = True


class Sampling(Section):
    """How many answers a step draws, and how."""

    prompts_per_step: Count = 8
    group_size: Count = 8
    max_new_tokens: Count = 256
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch_size: Count = 64


class RunConfig(TrainerConfig):
    """A whole run of `train`: sample, score, update, repeat."""

    out: Path
    steps: Count
    eval_every: Count = 10
    save_every: Count = 50
    data: Data
    sampling: Sampling = Sampling()
