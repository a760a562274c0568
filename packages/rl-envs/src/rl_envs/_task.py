"""What the model may do with a prompt, and how it is scored."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from rl_envs._calls import Caller, outside_any_loop
from rl_envs._chat.conversation import text_response
from rl_envs._episode import Episode
from rl_envs._loaded_task import LoadedTask, Spec
from rl_envs._prompts.messages import as_messages
from rl_envs._prompts.prompt import Prompt
from rl_envs._prompts.sequences import to_check
from rl_envs._rewards.base import Attempt
from rl_envs._tools.toolbox import Tools
from rl_envs._user_code import Loader

TIMEOUT = 600.0
CONCURRENCY = 1024


class Task:
    """Rewards, and optionally an environment, tools or an agent. It needs no tokenizer.

    Code is given as an object, as `file.py:name` under `base`, or as `package.module:name`.

    Args:
        reward: `exact`, `regex`, `math`, a function, or a list of these. With no `env`, the
            default is `exact`, which for an agent scores only a text that it returns.
        reward_weights: One for each reward; 1 by default.
        pattern: For `regex`.
        env: A class with a `step`, of which each episode gets an object.
        tools: A Python file whose public functions the model may call, a list of functions, or
            the command of an MCP server, as a list of words.
        agent: A function that calls the model through a client, and returns a reward or a text.
        agent_command: A program that does so, as a list of words.
    """

    def __init__(
        self,
        reward: Spec | Sequence[Spec] | None = None,
        *,
        reward_weights: Sequence[float] | None = None,
        pattern: str | None = None,
        env: Spec | None = None,
        tools: Tools | None = None,
        agent: Spec | None = None,
        agent_command: Sequence[str] | None = None,
        base: str | os.PathLike[str] = ".",
    ) -> None:
        self._loaded = LoadedTask(
            reward, reward_weights, pattern, env, tools, agent, agent_command, Loader(Path(base))
        )

    def check(self, *files: Sequence[Prompt]) -> None:
        """Raise `InputError` for the first prompt that lacks what a reward or the env needs."""
        prompts = [prompt for file in files for prompt in to_check(file)]
        for reward in self._loaded.rewards:
            reward.check(prompts)
        for prompt in prompts:
            self._loaded.check_for_env(prompt)

    def score(self, prompt: Prompt, responses: Sequence[str]) -> list[float | None]:
        """The rewards of these texts as a group of answers, to try a reward without a model."""
        self._loaded.check_one(prompt)
        episodes = [Episode(prompt) for _ in responses]
        attempts = []
        for text in responses:
            messages = [*as_messages(prompt.content), {"role": "assistant", "content": text}]
            attempts.append(Attempt(text_response(text), messages, 1))
        caller = Caller(TIMEOUT, CONCURRENCY, None)
        with outside_any_loop():
            asyncio.run(
                self._loaded.score(list(zip(episodes, attempts, strict=True)), caller, skips=False)
            )
        return [episode.reward for episode in episodes]


def loaded(task: Task) -> LoadedTask:
    """For the runner. An attribute would be public."""
    return task._loaded
