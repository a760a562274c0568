"""The tools of an MCP server, which is started from its command. It needs the `mcp` extra."""

import asyncio
import importlib.util
import json
import sys
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from rl_envs._errors import InputError, described, shown
from rl_envs._image import Image, from_base64
from rl_envs._tools.syntax import ToolCall, as_strict_json
from rl_envs._user_code import child_environment

_START_SECONDS = 120
_STOP_SECONDS = 10


class McpServer:
    """One server for all of a task's episodes. It ends when the task is dropped, or at exit.

    The client has a thread and an event loop of its own, because the schemas are needed before the
    episodes' loop exists, and that loop stands still while a model trains.
    """

    def __init__(self, command: list[str]) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise InputError("an MCP server's tools need the package mcp, in rl-envs' extra 'mcp'")
        connected: Future[tuple[Any, list[Any]]] = Future()
        self._loop = asyncio.new_event_loop()
        task = self._loop.create_task(_stay_connected(command, connected))
        thread = threading.Thread(target=_run, args=(task,), name="mcp", daemon=True)
        thread.start()
        stop = weakref.finalize(self, _stop, task, thread)
        try:
            self._client, tools = connected.result(_START_SECONDS)
        except Exception as error:
            cause = described(error) if connected.done() else f"no answer in {_START_SECONDS} s"
            stop()
            raise InputError(f"the MCP server {shown(command)} did not start: {cause}") from None
        if not tools:
            stop()
            raise InputError(f"the MCP server {shown(command)} has no tool")
        # Sorted, as the prompt must not depend on the order in which a server lists them.
        self.schemas = list(map(_schema, sorted(tools, key=lambda tool: tool.name)))

    async def call(self, name: str, arguments: Mapping[str, Any]) -> tuple[Any, bool]:
        """The reply, and whether it is an error. It raises if the server has gone."""
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED

        # What the client cannot write would end its connection, and with it every episode.
        if isinstance(fault := as_strict_json(ToolCall(name, dict(arguments))), str):
            return f"Error: the tool call is malformed: {fault}", True
        call = self._client.call_tool(name, dict(arguments))
        try:
            result = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self._loop))
        except MCPError as error:
            if error.code == CONNECTION_CLOSED:
                raise
            return f"Error: {error}", True
        if not result.content and result.structured_content is not None:
            return json.dumps(result.structured_content, ensure_ascii=False), result.is_error
        return list(map(_part, result.content)), result.is_error


async def _stay_connected(command: list[str], connected: Future[tuple[Any, list[Any]]]) -> None:
    try:
        from mcp import Client, StdioServerParameters, stdio_client

        server = StdioServerParameters(
            command=command[0], args=command[1:], env=child_environment()
        )
        async with Client(stdio_client(server, errlog=sys.__stderr__ or sys.stderr)) as client:
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
            connected.set_result((client, tools))
            await asyncio.Event().wait()
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if not connected.done():
            connected.set_exception(error)


def _run(task: "asyncio.Task[None]") -> None:
    with asyncio.Runner(loop_factory=task.get_loop) as runner:
        runner.run(asyncio.wait([task]))


def _stop(task: "asyncio.Task[None]", thread: threading.Thread) -> None:
    with suppress(RuntimeError):  # The loop has closed, or this is its own thread.
        task.get_loop().call_soon_threadsafe(task.cancel)
        thread.join(_STOP_SECONDS)


def _schema(tool: Any) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description or ""}
    return {"type": "function", "function": function | {"parameters": tool.input_schema}}


def _part(part: Any) -> str | Image:
    if part.type == "image":
        return Image(from_base64(part.data))
    return getattr(getattr(part, "resource", part), "text", f"[{part.type} left out]")
