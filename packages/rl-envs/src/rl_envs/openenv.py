"""An environment on an OpenEnv server. It needs the `openenv` extra, and not OpenEnv itself."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from pydantic_core import from_json

from rl_envs._chat.reasoning import final_part
from rl_envs._errors import InputError
from rl_envs._prompts.messages import Message, as_messages

__all__ = ["OpenEnv"]

_LARGEST_MESSAGE = 2**26
_SHORTEST_PAUSE = 0.005
_LONGEST_PAUSE = 1.0


class _Queue:
    """The episodes that wait for a full server. Only the first asks it, so none is passed over."""

    def __init__(self) -> None:
        self.head = asyncio.Lock()
        self.session_ended = asyncio.Event()


# By event loop and address. Each lasts as long as an episode that uses it.
_queues: WeakValueDictionary[tuple[object, str], _Queue] = WeakValueDictionary()


class _Refused(RuntimeError):
    def __init__(self, data: dict[str, Any]) -> None:
        self.code = data.get("code")
        details = [f"{error.get('loc')}: {error.get('msg')}" for error in data.get("errors", ())]
        super().__init__("; ".join([f"{data.get('message')} ({self.code})", *details]))


class OpenEnv:
    """One session over the server's WebSocket, since its HTTP routes keep no state.

    Subclass it, set `url`, and override `action` and `text` where the defaults do not suit.
    The row's prompt opens the conversation, followed by the first observation.

    Args:
        reset: A column of keywords for the server's `reset`. Its `seed` is by default the same
            for all of a prompt's episodes, so that they face the same problem.
    """

    url = ""

    def __init__(
        self, prompt: str | list[Message], group_seed: int, reset: dict[str, Any] | None = None
    ) -> None:
        if not self.url:
            raise InputError("subclass OpenEnv, and set url to the server's address")
        self._prompt = prompt
        self._options = {"seed": group_seed, **(reset or {})}
        self._socket: Any = None

    def action(self, response: str) -> dict[str, Any]:
        """The server's action: by default, the JSON object in the response.

        A `ValueError` goes back to the model, as does an action that the server finds invalid.
        """
        text = final_part(response)
        # `json` would take NaN or half of a character, over which the server ends the session.
        action = from_json(
            text[text.find("{") : text.rfind("}") + 1] or "null", allow_inf_nan=False
        )
        if not isinstance(action, dict):
            raise ValueError("write the action as a JSON object")
        return action

    def text(self, observation: dict[str, Any]) -> str:
        """What the model reads: by default, the observation's JSON without its metadata."""
        fields = {key: value for key, value in observation.items() if key != "metadata"}
        return json.dumps(fields, ensure_ascii=False)

    async def reset(self) -> str | list[Message]:
        first = self.text((await self._start())["observation"])
        if isinstance(self._prompt, str):
            return f"{self._prompt}\n\n{first}"
        *earlier, last = self._prompt
        if last["role"] != "user":
            return [*self._prompt, *as_messages(first)]
        return [*earlier, {**last, "content": f"{last['content']}\n\n{first}"}]

    async def step(self, response: str) -> tuple[str, float, bool]:
        try:
            action = self.action(response)
        except (ValueError, RecursionError) as error:
            return f"Error: {error}", 0.0, False
        try:
            result = await self._ask("step", action)
        except _Refused as error:
            if error.code != "VALIDATION_ERROR":
                raise
            return f"Error: {error}", 0.0, False
        return self.text(result["observation"]), result.get("reward") or 0.0, result["done"]

    async def close(self) -> None:
        from websockets.exceptions import ConnectionClosed

        if self._socket is not None:
            with suppress(ConnectionClosed):
                await self._socket.send('{"type": "close"}')
            await self._socket.close()
            self._queue.session_ended.set()

    async def _start(self) -> dict[str, Any]:
        """Open a session, waiting for one if the server has as many as it allows."""
        queue = _queues.setdefault((asyncio.get_running_loop(), self.url), _Queue())
        self._queue = queue
        if not queue.head.locked() and (first := await self._connect()):
            return first
        async with queue.head:
            pause = _SHORTEST_PAUSE
            while not (first := await self._connect()):
                # The session that ends may be another process's, so it also asks now and then.
                try:
                    async with asyncio.timeout(pause):
                        await queue.session_ended.wait()
                    pause = _SHORTEST_PAUSE
                except TimeoutError:
                    pause = min(2 * pause, _LONGEST_PAUSE)
                queue.session_ended.clear()
        return first

    async def _connect(self) -> dict[str, Any] | None:
        """The first observation, or `None` if the server has no free session."""
        from websockets.asyncio.client import connect

        address = re.sub("^http", "ws", self.url.rstrip("/").removesuffix("/ws")) + "/ws"
        is_local = urlsplit(address).hostname in ("localhost", "127.0.0.1", "::1")
        # No pings or time limits of its own: the loop may stand still while a model runs.
        self._socket = await connect(
            address,
            max_size=_LARGEST_MESSAGE,
            ping_interval=None,
            open_timeout=None,
            compression=None,
            proxy=None if is_local else True,
        )
        try:
            return await self._ask("reset", self._options)
        except _Refused as error:
            if error.code != "CAPACITY_REACHED":
                raise
        await self._socket.close()
        return None

    async def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        with suppress(ConnectionClosed):  # The server's reason may be waiting to be read.
            await self._socket.send(json.dumps({"type": kind, "data": data}))
        reply = json.loads(await self._socket.recv())
        if reply["type"] == "error":
            raise _Refused(reply["data"])
        return reply["data"]
