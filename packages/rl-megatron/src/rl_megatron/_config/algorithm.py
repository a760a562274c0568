"""The `[algorithm]` table and its presets."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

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

_LOSSES = ("clip", "gspo", "cispo", "sapo")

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
    "sapo": {"loss": "sapo"},
    "sft": {"average": "token"},
    "distill": {"average": "token"},
}
# What the recipes that learn from no reward have no use for.
_OF_REWARDS = ("advantage", "whiten", "gamma", "kl_coef", "kl_in_reward")
_UNUSED = {
    "sft": (*_OF_REWARDS, "loss", "dual_clip", "entropy_coef", "correction"),
    "distill": _OF_REWARDS,
}


class Algorithm(Section):
    """How rewards become a loss: a preset, chosen by `name`, and any settings to change in it."""

    name: str = "grpo"
    advantage: Literal["normalized", "centered", "leave_one_out", "return", "gae"] = "normalized"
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
    epochs: Count = 1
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

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        name = given.get("name", "grpo")
        if not isinstance(name, str) or name not in PRESETS:
            raise ValueError(f"there is no algorithm {name!r}; choose from {', '.join(PRESETS)}")
        estimator = {"kl_estimator": "k1"} if given.get("kl_in_reward") else {}
        return PRESETS[name] | estimator | given

    @field_validator("loss")
    @classmethod
    def _loss_exists(cls, loss: str) -> str:
        if loss not in _LOSSES and not names_code(loss):
            raise ValueError(
                f"there is no loss {loss!r}; choose from {', '.join(_LOSSES)} or file.py:function"
            )
        return loss

    @model_validator(mode="after")
    def _settings_agree(self) -> "Algorithm":
        if self.correction_low > self.correction_high:
            raise ValueError("correction_low is above correction_high")
        if self.dual_clip is not None and self.loss != "clip":
            raise ValueError(f'dual_clip belongs to loss = "clip", not to {self.loss!r}')
        if self.critic_warmup and not self.has_critic:
            raise ValueError('critic_warmup needs a critic, which advantage = "gae" brings')
        for key in _UNUSED.get(self.name, ()):
            if getattr(self, key) != Algorithm.model_fields[key].default:
                raise ValueError(f"{self.name} has no use for {key} = {getattr(self, key)!r}")
        return self

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"


def needs_of(algorithm: Algorithm) -> Needs:
    if algorithm.name == "sft":
        return Needs("demonstrations", rewards=False)
    if algorithm.name == "distill":
        return Needs(rewards=False, frozen=("teacher",))
    return Needs(frozen=("reference",) if algorithm.kl_coef else ())


def needs_rewards(algorithm: Algorithm) -> bool:
    return algorithm.name not in _UNUSED
