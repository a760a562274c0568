"""Play episodes by running an agent against the endpoint."""

import asyncio
import importlib.util
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from rl_envs._agents.call_log import CallLog
from rl_envs._agents.programs import Agent, without_key
from rl_envs._calls import Caller, CallSite
from rl_envs._chat.chat import Codec
from rl_envs._chat.conversation import Response, text_response
from rl_envs._episode import Episode, Generate, env_seeds
from rl_envs._errors import CallError, InputError
from rl_envs._rewards.base import as_verdict
from rl_envs._shared import SharedContext

AGENT_REWARD = "agent"

_log = logging.getLogger("rl_envs.endpoint")


def check_endpoint(codec: Codec) -> None:
    if importlib.util.find_spec("aiohttp") is None:
        raise InputError("the endpoint needs aiohttp, which is in rl-envs' extra 'agents'")
    if codec.template({}) is None:
        raise codec.needs_template("agents")


def warning_once() -> Callable[[str], None]:
    """A function that logs each parameter that sampling does not follow, the first time."""
    told = set()

    def warn(name: str) -> None:
        if name not in told:
            told.add(name)
            _log.warning("the agent sets %s, but sampling follows the run's settings", name)

    return warn


class AgentPlayer:
    """Gives each episode a key, runs the agent, and collects what it had the model sample."""

    def __init__(
        self,
        agent: Agent,
        codec: Codec,
        caller: Caller,
        *,
        host: str,
        max_new_tokens: int,
        max_calls: int,
    ) -> None:
        check_endpoint(codec)
        self._agent = agent
        self._codec = codec
        self._caller = caller
        self._host = host
        self._max_new_tokens = max_new_tokens
        self._max_calls = max_calls
        self._warn = warning_once()
        self._logs: dict[str, CallLog] = {}
        self._server = SharedContext(self._listening)

    async def play(
        self, episode: Episode, generate: Generate, place: tuple[int, ...]
    ) -> Response | None:
        """Fill in the episode, and give the text to score, unless there is none."""
        prompt = episode.prompt
        key = f"sk-{secrets.token_hex(24)}"
        log = CallLog(
            self._codec,
            generate,
            place,
            source=prompt.source,
            options=prompt.chat_template_kwargs,
            max_new_tokens=self._max_new_tokens,
            max_calls=self._max_calls,
            on_ignored=self._warn,
            key=key,
        )
        # The time that it waits for the model depends on the other episodes, and is not counted.
        site = CallSite(f"{prompt.source}: the agent", is_excused=log.is_sampling)
        try:
            async with self._admitted(key, log) as url, self._caller.slots:
                run = self._agent.run(prompt, env_seeds(place), url, key, self._caller, site)
                result = await _unless_sampling_fails(run, log)
        except CallError as error:
            raise type(error)(without_key(str(error), key)) from None
        finally:
            response = log.fill(episode)
        if isinstance(result, str):
            response = response and text_response(without_key(result, key))
        else:
            episode.rewards[AGENT_REWARD] = as_verdict(result, site)
        # Timing decides which of several branches met the limit, so nothing may be learnt there.
        if response is None or (episode.ended == "max_turns" and len(episode.segments) > 1):
            return None
        episode.response = response.text
        return response

    def _listening(self) -> AbstractAsyncContextManager[str]:
        from rl_envs._agents.server import listening

        return listening(self._logs.get, self._host, 0)

    @asynccontextmanager
    async def _admitted(self, key: str, log: CallLog) -> AsyncIterator[str]:
        async with self._server.use() as url:
            self._logs[key] = log
            try:
                yield url
            finally:
                del self._logs[key]
                await log.close()


async def _unless_sampling_fails(run: Any, log: CallLog) -> Any:
    """An agent may catch any error, so the generator's own is raised from here."""
    task = asyncio.ensure_future(run)
    try:
        await asyncio.wait([task, log.failure], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    if log.failure.done():
        raise log.failure.result()
    return task.result()
