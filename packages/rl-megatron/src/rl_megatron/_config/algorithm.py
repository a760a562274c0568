"""The `[algorithm]` table and its presets."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from rl_megatron._config.algorithm_class import algorithm_class, own_settings
from rl_megatron._config.needs import Needs
from rl_megatron._config.section import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Whole,
    names_code,
)

_CHOICES = {
    "loss": ("clip", "gspo", "cispo", "sapo"),
    "advantage": ("normalized", "centered", "leave_one_out", "return", "gae"),
}

# Each preset lists what it changes in its class's defaults. Algorithm's own are GRPO's.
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
    "sapo": {"loss": "sapo"},
    "sft": {},
    "distill": {},
    "dpo": {},
    "kto": {},
    "reward_model": {},
}


class Algorithm(Section):
    """How a batch becomes an update: a preset or `file.py:Name`, and settings to change in it."""

    # Further keys are the algorithm's own, and are checked against its `Settings`.
    model_config = ConfigDict(extra="allow")

    name: str = "grpo"
    advantage: str = "normalized"
    whiten: bool = False
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    loss: str = "clip"
    clip_low: Fraction = 0.2
    clip_high: NonNegative = 0.2
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    value_clip: Positive = 0.2
    average: Literal["token", "sample", "rollout", "prompt", "constant"] = "rollout"
    constant_length: Count = 1024
    kl_coef: NonNegative = 0.0
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    entropy_coef: NonNegative = 0.0
    epochs: Annotated[Count, Field(le=1024)] = 1
    mini_batches: Count = 1
    correction: Literal["none", "truncate", "mask"] = "none"
    correction_level: Literal["token", "sequence"] = "token"
    correction_low: NonNegative = 0.0
    correction_high: Positive = 2.0
    mixed_rewards: Literal["warn", "average", "keep"] = "warn"
    kl_in_reward: bool = False
    critic_warmup: Whole = 0
    sapo_tau_positive: Positive = 1.0
    sapo_tau_negative: Positive = 1.05
    save_critic: bool = False

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        name = given.get("name", "grpo")
        if not isinstance(name, str) or not (name in PRESETS or names_code(name)):
            raise ValueError(
                f"there is no algorithm {name!r}; choose from {', '.join(PRESETS)} or file.py:Name"
            )
        own = own_settings(algorithm_class(name))
        extra = {key: value for key, value in given.items() if key not in cls.model_fields}
        defaults = own.model_validate(extra).model_dump(mode="json")
        # As a reward, only k1 gives the KL's own gradient.
        estimator = {"kl_estimator": "k1"} if given.get("kl_in_reward") else {}
        shared = {key: value for key, value in given.items() if key not in extra}
        return defaults | PRESETS.get(name, {}) | estimator | shared

    @field_validator(*_CHOICES)
    @classmethod
    def _is_built_in_or_code(cls, value: str, info: ValidationInfo) -> str:
        key = str(info.field_name)
        if value not in _CHOICES[key] and not names_code(value):
            choices = ", ".join(_CHOICES[key])
            raise ValueError(f"there is no {key} {value!r}; choose from {choices} or file.py:name")
        return value

    @model_validator(mode="after")
    def _settings_agree(self) -> "Algorithm":
        if self.correction_low > self.correction_high:
            raise ValueError("correction_low is above correction_high")
        if self.dual_clip is not None and self.loss != "clip":
            raise ValueError(f'dual_clip belongs to loss = "clip", not to {self.loss!r}')
        for key in ("critic_warmup", "save_critic"):
            if getattr(self, key) and not self.has_critic:
                raise ValueError(f'{key} needs a critic, which advantage = "gae" brings')
        for key in algorithm_class(self.name).unused:
            if getattr(self, key) != Algorithm.model_fields[key].default:
                raise ValueError(f"{self.name} has no use for {key} = {getattr(self, key)!r}")
        return self

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"


def needs_of(algorithm: Algorithm) -> Needs:
    """What the algorithm's class asks for, and the reference that a KL term needs."""
    needs: Needs = algorithm_class(algorithm.name).needs(algorithm)
    if algorithm.kl_coef and "reference" not in needs.frozen:
        return replace(needs, frozen=("reference", *needs.frozen))
    return needs
