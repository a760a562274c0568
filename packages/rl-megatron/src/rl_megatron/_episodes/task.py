"""Each source's `Task`: its rewards, and its environment, tools or agent."""

from collections.abc import Callable
from typing import Any

from rl_envs import Task
from rl_megatron._config import RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.run import uses_reward
from rl_megatron._config.sources import (
    TURN_KEYS,
    has_agent,
    has_own_reward,
    naming_source,
    source_configs,
)
from rl_megatron._errors import InputError


def unscored(response: str) -> float:
    """Stands in for the reward of an algorithm that needs none."""
    return 0.0


UNSCORED = unscored.__name__


def load_tasks(config: RunConfig, function: Callable[..., Any] | None) -> dict[str, Task]:
    """Each source's task. A `function` replaces `data.reward`, and not a source's own reward."""
    own = [k for k, v in (config.data.sources or {}).items() if has_own_reward(v)]
    sources = source_configs(config)
    if function is not None and len(own) == len(sources):
        raise InputError("every source names its own reward, so the argument `reward` is unused")
    tasks = {}
    for name, source in sources.items():
        with naming_source(name):
            tasks[name] = _load_task(source, None if name in own else function)
    return tasks


def _load_task(config: RunConfig, function: Callable[..., Any] | None) -> Task:
    data = config.data
    if not needs_of(config.algorithm).samples:
        return Task(unscored)
    turns: dict[str, Any] = {key: getattr(data, key) for key in TURN_KEYS}
    # An agent, like an environment, may give the reward itself.
    is_scored = "reward" in data.model_fields_set if has_agent(config) else uses_reward(config)
    if function is None and not (is_scored or has_agent(config)) and data.env is None:
        function = unscored
    reward: Any = data.reward if is_scored else None
    weights, pattern = data.reward_weights, data.pattern
    if function is not None:
        reward = function
        weights = None
        pattern = None
    rewards = reward if isinstance(reward, tuple) else (reward,)
    # It holds the reward model's place, or a row for which every function in TRL's form gives
    # None would be left out before the model could score it. `Task` refuses unmatched weights.
    is_matched = weights is None or len(weights) == len(rewards)
    if data.reward_model is not None and reward not in (None, unscored) and is_matched:
        reward, weights = (*rewards, unscored), weights and (*weights, 1.0)
    return Task(reward, reward_weights=weights, pattern=pattern, **turns)
