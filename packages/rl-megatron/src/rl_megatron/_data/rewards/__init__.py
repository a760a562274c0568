"""Rewards: three built-in rules, and the user's own function."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_megatron._config.section import names_code
from rl_megatron._data.rewards.base import Reward
from rl_megatron._data.rewards.built_in import ExactReward, MathReward, RegexReward
from rl_megatron._data.rewards.function import FunctionReward
from rl_megatron._data.user_code import load_named
from rl_megatron._errors import InputError, listed, shown, suggestion

__all__ = ["Reward", "load_reward"]

_BUILT_IN = ("exact", "regex", "math")


def load_reward(
    spec: str | Callable[..., Any], *, pattern: str | None = None, base: Path
) -> Reward:
    """The reward that `spec` names: a built-in, `file.py:function` under `base`, or a callable."""
    if pattern is not None and spec != "regex":
        raise InputError(f"a pattern is only for the reward 'regex', not for {shown(spec)}")
    if isinstance(spec, Reward):
        return spec
    if callable(spec):
        return FunctionReward(repr(getattr(spec, "__name__", type(spec).__name__)), spec)
    if spec == "exact":
        return ExactReward("'exact'")
    if spec == "regex":
        return RegexReward(pattern)
    if spec == "math":
        return MathReward()
    if not names_code(spec):
        raise InputError(
            f"unknown reward {spec!r}{suggestion(spec, _BUILT_IN)}; "
            f"use {listed(_BUILT_IN)} or 'file.py:function'"
        )
    return FunctionReward(repr(spec), load_named(spec, "reward", Callable, Path(base)))
