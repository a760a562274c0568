"""Rewards: three built-in rules, and the user's own function."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_megatron._errors import InputError, listed, shown, suggestion
from rl_megatron._rewards.base import Reward
from rl_megatron._rewards.built_in import ExactReward, MathReward, RegexReward
from rl_megatron._rewards.function import FunctionReward, import_function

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
    file, _, function = spec.rpartition(":")
    if not file.endswith(".py") or not function:
        raise InputError(
            f"unknown reward {spec!r}{suggestion(spec, _BUILT_IN)}; "
            f"use {listed(_BUILT_IN)} or 'file.py:function'"
        )
    return FunctionReward(
        repr(spec), import_function(Path(base) / Path(file).expanduser(), function)
    )
