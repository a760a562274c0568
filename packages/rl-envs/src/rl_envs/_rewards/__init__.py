"""Rewards: three built-in rules, and the user's own function."""

from collections.abc import Callable
from typing import Any

from rl_envs._errors import InputError, listed, suggestion
from rl_envs._rewards.base import Reward
from rl_envs._rewards.function import FunctionReward
from rl_envs._rewards.matching import ExactReward, RegexReward
from rl_envs._user_code import Loader, is_reference

_BUILT_IN = ("exact", "regex", "math")


def load_reward(spec: str | Callable[..., Any], pattern: str | None, loader: Loader) -> Reward:
    """The reward that `spec` names: a built-in, `file.py:function`, or a callable."""
    if spec == "exact":
        return ExactReward("exact")
    if spec == "regex":
        return RegexReward(pattern)
    if spec == "math":
        from rl_envs._rewards.maths import MathReward  # Only this one needs mpmath.

        return MathReward("math")
    if isinstance(spec, str) and is_reference(spec):
        name = spec.rpartition(":")[2]
        spec = loader.find(spec, "reward")
    elif callable(spec):
        named = getattr(spec, "func", spec)  # A partial has no name of its own.
        name = getattr(named, "__name__", type(named).__name__)
    else:
        raise InputError(
            f"unknown reward {spec!r}{suggestion(str(spec), _BUILT_IN)}; "
            f"use {listed(_BUILT_IN)} or 'file.py:function'"
        )
    function: Any = spec
    is_ours = isinstance(spec, type) and issubclass(spec, Reward)  # As the adapters are.
    return function() if is_ours else FunctionReward(name, function)
