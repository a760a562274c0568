"""A task's code, loaded: its rewards, and its environment, tools or agent."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from rl_envs._agents.player import AGENT_REWARD
from rl_envs._agents.programs import Agent, CommandAgent, FunctionAgent
from rl_envs._calls import Caller, all_of
from rl_envs._episode import Episode
from rl_envs._errors import CallError, CallTimeout, InputError, shown
from rl_envs._prompts.prompt import Prompt
from rl_envs._rewards import load_reward
from rl_envs._rewards.base import Attempt, Reward
from rl_envs._sessions import ENV_REWARD
from rl_envs._tools.toolbox import Toolbox, Tools
from rl_envs._user_code import KeywordFunction, Loader, is_reference, row_keywords

Spec = str | Callable[..., Any]


class LoadedTask:
    """What a `Task` holds once its settings are checked and its files have run."""

    def __init__(
        self,
        reward: Spec | Sequence[Spec] | None,
        reward_weights: Sequence[float] | None,
        pattern: str | None,
        env: Spec | None,
        tools: Tools | None,
        agent: Spec | None,
        agent_command: Sequence[str] | None,
        loader: Loader,
    ) -> None:
        if env is not None and tools is not None:
            raise InputError("set env or tools, not both; an environment may call tools itself")
        has_agent = agent is not None or agent_command is not None
        if has_agent and sum(one is not None for one in (env, tools, agent, agent_command)) > 1:
            raise InputError(
                "set only one of agent, agent_command, env and tools; an agent runs its own tools"
            )
        if reward is None:
            reward = [] if env is not None or has_agent else ["exact"]
        specs = [reward] if isinstance(reward, str) or callable(reward) else list(reward)
        weights = [1.0] * len(specs) if reward_weights is None else list(reward_weights)
        if not specs and env is None and not has_agent:
            raise InputError("there is no reward, and no env to give one")
        if len(weights) != len(specs):
            raise InputError(f"there are {len(specs)} rewards, but {len(weights)} reward_weights")
        if not all(map(math.isfinite, weights)):
            raise InputError(f"reward_weights must be finite, not {shown(weights)}")
        if pattern is not None and "regex" not in specs:
            raise InputError(f"a pattern is only for the reward 'regex', not for {shown(reward)}")

        self.rewards = [load_reward(spec, pattern, loader) for spec in specs]
        self._weights = {} if env is None else {ENV_REWARD: 1.0}
        self._for_text: Reward | None = None  # If an agent returns text, and no reward is set.
        if has_agent:
            self._weights[AGENT_REWARD] = 1.0
        if has_agent and not specs:
            self._for_text = load_reward("exact", None, loader)
            self._weights[self._for_text.name] = 1.0
        for one, weight in zip(self.rewards, weights, strict=True):
            if one.name in self._weights:
                one.name = f"{one.name}_{len(self._weights) + 1}"
            self._weights[one.name] = weight
        self.tools = None if tools is None else Toolbox(tools, loader)
        self.env = None if env is None else _find_env(env, loader)
        self.make_env = None if self.env is None else KeywordFunction(self.env, "the environment")
        self.agent: Agent | None = None if agent is None else FunctionAgent(agent, loader)
        if agent_command is not None:
            self.agent = CommandAgent(agent_command, loader, prints_text=bool(specs))

    def check_one(self, prompt: Prompt) -> None:
        for reward in self.rewards:
            reward.check_one(prompt)
        self.check_for_env(prompt)

    def check_for_env(self, prompt: Prompt) -> None:
        if self.agent is not None:
            self.agent.check(prompt)
        env = self.make_env
        if env is not None and (need := env.unmet_need(prompt, self.env_keywords(prompt, 0, 0))):
            raise InputError(f"{prompt.source}: the environment needs {need}")

    @staticmethod
    def env_keywords(prompt: Prompt, seed: int, group_seed: int) -> dict[str, Any]:
        return {"seed": seed, "group_seed": group_seed} | row_keywords(prompt)

    async def score(
        self, group: Sequence[tuple[Episode, Attempt]], caller: Caller, *, skips: bool
    ) -> None:
        """Fill in the rewards of one prompt's episodes."""

        async def judge(reward: Reward, part: Sequence[tuple[Episode, Attempt]]) -> Any:
            try:
                return await reward.verdicts(part[0][0].prompt, [one for _, one in part], caller)
            except CallError as error:
                if not skips:
                    raise
                return error

        work = [
            (reward, part)
            for reward in self.rewards
            for part in ([group] if reward.sees_group and group else [[one] for one in group])
        ]
        for episode, attempt in group:
            if self._for_text is not None and AGENT_REWARD not in episode.rewards:
                self._for_text.check_one(episode.prompt)
                work.append((self._for_text, [(episode, attempt)]))
        # Recorded in the order of the work, whichever call ends first.
        for (reward, part), found in zip(work, await all_of(judge(*w) for w in work), strict=True):
            for index, (episode, _) in enumerate(part):
                failed = isinstance(found, CallError)
                episode.rewards[reward.name] = None if failed else found[index]
                if failed:
                    record_fault(episode, found)
        # In TRL's form, None says that a reward is not for this row, and the others still count.
        optional = {reward.name for reward in self.rewards if reward.sees_group}
        for episode, _ in group:
            given = {name: value for name, value in episode.rewards.items() if value is not None}
            if (
                given
                and episode.error is None
                and episode.rewards.keys() - given.keys() <= optional
            ):
                episode.reward = math.fsum(self._weights[name] * given[name] for name in given)


def record_fault(episode: Episode, error: CallError) -> None:
    episode.error = episode.error or str(error)
    episode.timed_out |= isinstance(error, CallTimeout)


def _find_env(env: Spec, loader: Loader) -> Callable[..., Any]:
    if isinstance(env, str) and is_reference(env):
        env = loader.find(env, "environment")
    if not callable(env):
        raise InputError(f"env must be a class, written as 'file.py:Class', not {shown(env)}")
    if inspect.isclass(env) and not callable(getattr(env, "step", None)):
        raise InputError(f"the environment {env.__name__!r} has no method step(response)")
    return env
