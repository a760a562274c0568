"""Chat messages as files and environments give them, in the one form that templates expect."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_envs._errors import InputError, listed, shown
from rl_envs._files.columns import canonical, check_distinct
from rl_envs._prompts.images import Message, as_image, place, read_parts

__all__ = ["Message", "as_messages", "checked_messages", "from_json"]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def as_messages(content: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def checked_messages(messages: Sequence[object], folder: Path | None = None) -> list[Message]:
    """Each message with a known `role`, text as its `content`, and objects for any calls.

    Images go under `images`, and their relative paths start from `folder`.
    """
    return [_message(f"message {at}", one, folder) for at, one in enumerate(messages, 1)]


def from_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{subject} text that is not valid JSON: {error}") from None


def _message(name: str, message: Any, folder: Path | None) -> Message:
    is_plain = type(message) is dict and len(message) == 2 and message.get("role") in _ROLES
    if is_plain and type(message.get("content")) is str:  # As nearly all are.
        return {"role": message["role"], "content": message["content"]}
    if not isinstance(message, dict) or not all(isinstance(key, str) for key in message):
        raise InputError(f"{name} must have a role and a content, not {shown(message)}")
    check_distinct(message)
    fields = {canonical(key): value for key, value in message.items() if value is not None}
    if "role" not in fields and "from" in fields:
        fields["role"] = fields.pop("from")
        fields["content"] = fields.pop("value", None)
    role = fields.pop("role", None)
    content = fields.pop("content", None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if role == "function_call":  # LLaMA-Factory's
        role, content, calls = "assistant", None, content
    if calls and (calls := _calls(name, calls)):
        fields["tool_calls"] = calls
        content = content or ""
    listed_images = fields.pop("images", None) or []
    if isinstance(content, list):
        try:
            fields |= read_parts(content, folder)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        content = fields.pop("content")
    if not isinstance(role, str) or not isinstance(content, str):
        raise InputError(
            f"{name} must have text under 'role' and 'content'; it is {shown(message)}"
        )
    known = _SHAREGPT_ROLES.get(canonical(role), canonical(role))
    if known not in _ROLES:
        raise InputError(f"{name} has the role {shown(role)}; use {listed(_ROLES)}")
    checked = {"role": known, "content": content, **fields}
    if listed_images:
        given = listed_images if isinstance(listed_images, list) else [listed_images]
        [checked] = place([checked], [one and as_image(one, folder) for one in given])
    if known == "assistant" and "images" in checked:
        raise InputError(f"{name} is the assistant's and holds an image, which no model can write")
    return checked


def _calls(name: str, calls: Any) -> list[dict[str, Any]]:
    if isinstance(calls, str):
        calls = from_json(calls, f"{name} has as its tool calls")
    return [_call(name, call) for call in (calls if isinstance(calls, list) else [calls or {}])]


def _call(name: str, call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{name} has a tool call with no name: {shown(call)}")
    arguments = function.get("arguments", function.get("parameters")) or {}
    # OpenAI's API stores them as JSON text, which a template would encode a second time.
    if isinstance(arguments, str):
        arguments = from_json(arguments, f"{name} has as a call's arguments")
    if not isinstance(arguments, dict):
        raise InputError(f"{name} has a call whose arguments are no object: {shown(arguments)}")
    others = {key: value for key, value in call.items() if key == "id" or function is not call}
    function = {"name": function["name"], "arguments": arguments}
    return {**others, "type": "function", "function": function}
