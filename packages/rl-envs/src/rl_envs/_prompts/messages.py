"""Chat messages as files and environments give them, in the one form that templates expect."""

import json
from collections.abc import Sequence
from typing import Any

from rl_envs._errors import InputError, listed, shown
from rl_envs._files.columns import canonical, check_distinct, lookup

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def as_messages(content: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def checked_messages(messages: Sequence[object]) -> list[Message]:
    """Each message with a known `role`, text as its `content`, and objects for any calls."""
    return [_message(f"message {number}", one) for number, one in enumerate(messages, 1)]


def from_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{subject} text that is not valid JSON: {error}") from None


def _message(name: str, message: object) -> Message:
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
    if isinstance(content, list):
        parts = [lookup(part, "text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise InputError(f"{name} holds media, and only text can be trained on")
        content = "".join(parts)
    if not isinstance(role, str) or not isinstance(content, str):
        raise InputError(
            f"{name} must have text under 'role' and 'content'; it is {shown(message)}"
        )
    known = _SHAREGPT_ROLES.get(canonical(role), canonical(role))
    if known not in _ROLES:
        raise InputError(f"{name} has the role {shown(role)}; use {listed(_ROLES)}")
    return {"role": known, "content": content, **fields}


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
