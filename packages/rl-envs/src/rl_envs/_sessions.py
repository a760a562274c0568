"""What answers the model during one episode: nothing, its tools, or an environment."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rl_envs._calls import Caller, CallSite
from rl_envs._chat.conversation import Response
from rl_envs._episode import Episode
from rl_envs._errors import CallError, InputError, shown
from rl_envs._image import is_image
from rl_envs._prompts.images import from_parts
from rl_envs._prompts.messages import Message, checked_messages
from rl_envs._rewards.base import as_verdict
from rl_envs._threads import Threads
from rl_envs._tools.formats import ToolFormat
from rl_envs._tools.toolbox import Toolbox

ENV_REWARD = "env"

Observation = str | list[Message]


@dataclass(frozen=True)
class Feedback:
    """What follows one turn of the model."""

    observation: Observation
    done: bool


class Session:
    """A single turn, which nothing answers."""

    async def open(self) -> Observation | None:
        """An opening to replace the prompt."""
        return None

    async def step(self, response: Response, turn: int, is_last: bool) -> Feedback:
        return Feedback([], True)

    async def close(self) -> None:
        pass

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            await self.close()
        except CallError:
            if error is None:  # Otherwise the first fault is the one to tell.
                raise


class ToolSession(Session):
    """Runs the calls in each response. A response without one ends the episode."""

    def __init__(self, episode: Episode, tools: Toolbox, form: ToolFormat, caller: Caller) -> None:
        self._episode = episode
        self._tools = tools
        self._format = form
        self._caller = caller

    async def step(self, response: Response, turn: int, is_last: bool) -> Feedback:
        found = self._format.parse(response)
        replies = []
        for call in () if is_last else found:  # In order, since one may depend on the one before.
            reply = {"role": "tool"}
            if isinstance(call, str):
                text, failed = f"Error: the tool call is malformed: {call}", True
            else:
                reply["name"] = call.name
                site = CallSite(
                    f"{self._episode.prompt.source}: turn {turn}: the tool {call.name!r}"
                )
                bound = self._tools.bound(call.name, call.arguments)
                text, failed = await self._caller.in_thread(
                    bound, site, self._caller.shared_threads
                )
            self._episode.tool_calls += 1
            self._episode.tool_errors += failed
            if self._format.needs_ids:
                fallback = f"call{self._episode.tool_calls:05}"
                reply["tool_call_id"] = self._format.id_for(call, fallback)
            replies.append(reply | from_parts([text] if isinstance(text, str) else text, "\n"))
        return Feedback(_encodable(replies), not found)


class EnvSession(Session):
    """A plain environment is made, stepped and closed on one thread; an async one on the loop."""

    def __init__(
        self, episode: Episode, make: Callable[[], Any], is_async: bool, caller: Caller
    ) -> None:
        self._episode = episode
        self._make = make
        self._is_async = is_async
        self._caller = caller
        self._thread = Threads()
        self._env: Any = None
        self._is_closed = False

    def _site(self, method: str, turn: int | None = None, detail: str = "") -> CallSite:
        when = "" if turn is None else f"turn {turn}: "
        return CallSite(f"{self._episode.prompt.source}: {when}the environment's {method}", detail)

    def _construct(self) -> None:
        self._env = self._make()
        if self._is_closed and hasattr(self._env, "close"):  # The episode was given up meanwhile.
            self._env.close()

    async def open(self) -> Observation | None:
        if self._is_async:
            self._caller.watched(self._construct, self._site("constructor"))
        else:
            await self._caller.in_thread(self._construct, self._site("constructor"), self._thread)
        self._episode.rewards[ENV_REWARD] = 0.0
        if not callable(getattr(self._env, "step", None)):
            raise self._site("constructor").fault(f"gave {shown(self._env)}, which has no step")
        if not hasattr(self._env, "reset"):
            return None
        site = self._site("reset")
        opening = await self._caller.in_thread(self._env.reset, site, self._thread)
        return None if opening is None else _observation(opening, site)

    async def step(self, response: Response, turn: int, is_last: bool) -> Feedback:
        site = self._site("step", turn, f", for the response {shown(response.text)}")
        bound = functools.partial(self._env.step, response.text)
        result = await self._caller.in_thread(bound, site, self._thread)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise site.fault(f"returned {shown(result)}, not (observation, reward, done)")
        observation, reward, done = result
        done = done.tolist() if hasattr(done, "tolist") else done
        if not isinstance(done, int) or done not in (0, 1):
            raise site.fault(f"returned {shown(done)} for done, not True or False")
        reward = as_verdict(reward, site)
        total = self._episode.rewards[ENV_REWARD]
        self._episode.rewards[ENV_REWARD] = (
            None if total is None or reward is None else total + reward
        )
        if done and (
            observation is None or (isinstance(observation, str | list) and not observation)
        ):
            return Feedback([], True)
        return Feedback(_observation(observation, site), bool(done))

    async def close(self) -> None:
        self._is_closed = True
        try:
            if hasattr(self._env, "close"):
                await self._caller.in_thread(self._env.close, self._site("close"), self._thread)
        finally:
            self._thread.stop()


def is_async_env(env: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(getattr(getattr(env, "func", env), "step", None))


def _observation(value: object, site: CallSite) -> Observation:
    if isinstance(value, str):
        return _encodable(value)
    parts = value if isinstance(value, list) else [value]
    if any(is_image(part) or (isinstance(part, dict) and _is_part(part)) for part in parts):
        value = [{"role": "user", "content": parts}]
    if not isinstance(value, list) or not value:
        raise site.fault(
            f"gave the observation {shown(value)}, not text, an image or a list of messages"
        )
    try:
        return _encodable(checked_messages(value))
    except InputError as error:
        raise site.fault(f"gave an observation whose {error}") from None


def _is_part(value: dict[str, Any]) -> bool:
    return "type" in value and "role" not in value


def _encodable(value: Any) -> Any:
    """A program's output may hold bytes that are no text, as lone surrogates. No tokenizer can."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    return [
        {key: _encodable(v) if isinstance(v, str) else v for key, v in m.items()} for m in value
    ]
