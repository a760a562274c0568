"""The two kinds of agent: a Python function, and a command."""

import asyncio
import functools
import inspect
import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any
from urllib.parse import urlsplit

from rl_envs._agents.api import HIDDEN_KEY, MODEL
from rl_envs._agents.supervisor import supervised
from rl_envs._calls import Caller, CallSite
from rl_envs._errors import CallTimeout, InputError, escaped, listed, shown
from rl_envs._prompts.images import for_chat_api
from rl_envs._prompts.prompt import Prompt
from rl_envs._threads import Threads
from rl_envs._user_code import (
    KeywordFunction,
    Loader,
    child_environment,
    is_reference,
    row_keywords,
)

# An agent's shell can print any variable, which would then be logged and trained on.
_SECRET = re.compile(
    r"(?!AGENT_)(\w+_)?((API)?KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS|HEADERS)(_\w+)?", re.IGNORECASE
)
_LONGEST_RESULT = 2**20
_LONGEST_COMPLAINT = 1000


class FunctionAgent:
    """An async function runs on the event loop, and a plain one on a thread of its own."""

    def __init__(self, agent: str | Callable[..., Any], loader: Loader) -> None:
        if isinstance(agent, str) and is_reference(agent):
            agent = loader.find(agent, "agent")
        if not callable(agent):
            raise InputError(f"agent must be a function, as in 'file.py:run', not {shown(agent)}")
        self._function = KeywordFunction(agent, "the agent")
        names = self._function.names
        # Without both, its client would call the vendor's own service.
        if not self._function.takes_all and not {"base_url", "api_key"} <= set(names):
            raise InputError(
                f"the agent takes {listed(names)}, and needs 'base_url' and 'api_key' too, "
                "to give them to its client"
            )

    def check(self, prompt: Prompt) -> None:
        if need := self._function.unmet_need(prompt, _keywords(prompt, {}, "", "")):
            raise InputError(f"{prompt.source}: the agent needs {need}")

    async def run(
        self,
        prompt: Prompt,
        seeds: dict[str, int],
        url: str,
        key: str,
        caller: Caller,
        site: CallSite,
    ) -> Any:
        keywords = _keywords(prompt, seeds, url, key) | {"prompt": _sendable(prompt)}
        bound = self._function.bound(prompt, keywords)
        thread = Threads()
        try:
            return await caller.in_thread(bound, site, thread)
        except CallTimeout as error:
            hint = "; if its client blocks, it must be a plain function, and not async"
            raise CallTimeout(f"{error}{hint * inspect.iscoroutinefunction(bound)}") from None
        finally:
            thread.stop()


def _sendable(prompt: Prompt) -> Any:
    try:
        return for_chat_api(prompt.content)
    except InputError as error:
        raise InputError(f"{prompt.source}: {error}") from None


def _keywords(prompt: Prompt, seeds: dict[str, int], url: str, key: str) -> dict[str, Any]:
    endpoint = {"base_url": url, "api_key": key, "model": MODEL}
    return {"seed": 0, "group_seed": 0} | seeds | row_keywords(prompt) | endpoint


class CommandAgent:
    """A process for each episode. `prints_text` says that a reward is there to score its result."""

    def __init__(self, command: Sequence[str], loader: Loader, *, prints_text: bool) -> None:
        self._command = loader.command(command, "agent_command")
        self._prints_text = prints_text

    def check(self, prompt: Prompt) -> None:
        """Any row will do, since the command gets all of it."""

    async def run(
        self,
        prompt: Prompt,
        seeds: dict[str, int],
        url: str,
        key: str,
        caller: Caller,
        site: CallSite,
    ) -> Any:
        row = {**seeds, **prompt.extra, "prompt": _sendable(prompt), "label": prompt.label}
        # Files, since a pipe fills up, and stays open while any child holds it.
        with (
            tempfile.TemporaryFile() as stdin,
            tempfile.TemporaryFile() as stdout,
            tempfile.TemporaryFile() as stderr,
        ):
            stdin.write(json.dumps(row, default=str).encode() + b"\n")
            stdin.seek(0)
            files = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            run = functools.partial(self._exit_code, _environment(url, key), files)
            if code := await caller.in_thread(run, site, caller.shared_threads):
                complaint = _tail(stderr, key).strip()[-_LONGEST_COMPLAINT:]
                raise site.fault(f"ended with the exit code {code}: {escaped(complaint)}")
            printed = _tail(stdout, key).rstrip()
            if "\n" not in printed and stdout.tell() > _LONGEST_RESULT:
                raise site.fault(f"printed a last line of over {_LONGEST_RESULT:,} bytes")
        return self._result(printed.rpartition("\n")[2], site)

    async def _exit_code(self, environment: dict[str, str], files: dict[str, Any]) -> int:
        start = asyncio.create_subprocess_exec(
            *supervised(self._command),
            env=environment,
            start_new_session=True,
            **files,
        )
        # Cancelled while it starts, asyncio would kill the supervisor and leave its children.
        starting = asyncio.ensure_future(start)
        try:
            return await (await asyncio.shield(starting)).wait()
        finally:
            process = await starting
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    def _result(self, line: str, site: CallSite) -> Any:
        """A model that answers 100 must not get that as its reward, so the settings decide."""
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            if self._prints_text:
                return line
            raise site.fault(
                f"printed {shown(line)} last, which is not a number; set a reward to score text"
            ) from None
        return line if self._prints_text and not isinstance(value, str) else value


def _tail(file: IO[bytes], key: str) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_RESULT))
    return without_key(file.read().decode(errors="replace"), key)


def without_key(text: str, key: str) -> str:
    return text.replace(key, HIDDEN_KEY)


def _environment(url: str, key: str) -> dict[str, str]:
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    direct = ",".join(filter(None, [direct, urlsplit(url).hostname]))
    inherited = {k: v for k, v in child_environment().items() if not _SECRET.fullmatch(k)}
    return inherited | {
        "OPENAI_BASE_URL": url,
        "OPENAI_API_BASE": url,
        "OPENAI_API_KEY": key,
        "OPENAI_MODEL": MODEL,
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": key,
        "ANTHROPIC_MODEL": MODEL,
        # Otherwise the Agents SDK sends every episode to OpenAI, with the key.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "no_proxy": direct,
        "NO_PROXY": direct,
    }


Agent = FunctionAgent | CommandAgent
