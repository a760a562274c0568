"""An environment of the `verifiers` library, as an agent. It needs the `verifiers` extra."""

import copy
import functools
import itertools
import json
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from rl_envs._errors import InputError
from rl_envs._shared import SharedContext

__all__ = ["Verifiers"]

# Its servers keep a client and a socket for each episode's key, until they stop.
_EPISODES_A_SERVER = 256


class Verifiers:
    """Runs the environment's own harness, tools and rewards against the episode's endpoint.

    Args:
        config: What the `[env]` table of its own settings holds.

        run = Verifiers({"taskset": {"id": "gsm8k"}, "agent": {"runtime": {"type": "docker"}}})
        run.write_prompts("train.jsonl")  # and then Task(agent=run)
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.utils.loaders import load_environment, resolve_env_config

        resolved = resolve_env_config(copy.deepcopy(dict(config)))
        for role, agent in agent_config_fields(resolved).items():
            is_named = "type" in config.get(role, {}).get("runtime", ())
            if agent.runtime.type == "prime" and not is_named:
                raise InputError(
                    f"set {role}.runtime.type, such as to 'docker'; verifiers' default would rent "
                    "a remote sandbox for each episode, and open a public tunnel to it"
                )
        self._env = load_environment(resolved)
        self._tasks: list[Any] = []
        self._served = SharedContext(self._serving, _EPISODES_A_SERVER)

    def write_prompts(self, path: str | os.PathLike[str], size: int | None = None) -> None:
        """Write a row for each task, or for the first `size`. A row only points to its task."""
        if size is None and not self._env.taskset.bounded:
            raise InputError("this taskset never ends, so give a size")
        rows = [
            {"prompt": _shown_prompt(task), "task_index": index, "task_key": task.key}
            for index, task in enumerate(itertools.islice(self._env.taskset, size))
        ]
        with open(path, "w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    @functools.cached_property
    def _unread(self) -> Any:
        return iter(self._env.taskset)

    def _task(self, index: int, key: str) -> Any:
        self._tasks += itertools.islice(self._unread, max(0, index + 1 - len(self._tasks)))
        if not 0 <= index < len(self._tasks) or self._tasks[index].key != key:
            raise InputError("the taskset has changed since its prompts were written")
        return self._tasks[index]

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[Any]:
        env = copy.copy(self._env)  # `serving` keeps its servers on the object.
        async with env.serving():
            yield env

    async def __call__(
        self, task_index: int, task_key: str, base_url: str, api_key: str, model: str
    ) -> float:
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import EvalClientConfig

        task = self._task(int(task_index), task_key)
        # It takes a key only from the environment, which all episodes share, or from headers.
        # For each API it writes over one of these two, and the endpoint finds the other.
        headers = {"Authorization": f"Bearer {api_key}", "X-Api-Key": api_key}
        client = EvalClientConfig(base_url=base_url, api_key_var="", headers=headers)
        async with self._served.use() as env:
            episode = await env.run_episode(task, ModelContext(model, client))
        if not episode.ok:
            errors = [*episode.errors, *(error for one in episode.traces for error in one.errors)]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        ours = [one for one in episode.traces if one.agent.config.client.base_url == base_url]
        if len(ours) != 1 or not ours[0].agent.trainable:
            raise InputError(
                "all of an episode's calls share one reward, so one trainable agent may use the "
                "policy; give each other role a client of its own"
            )
        return ours[0].reward


def _shown_prompt(task: Any) -> str:
    prompt = task.data.prompt
    return prompt if isinstance(prompt, str) and prompt.strip() else task.data.name or task.key
