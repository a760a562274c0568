"""Chat messages, as a file or an environment gives them."""

from collections.abc import Sequence
from typing import Any

from rl_envs._errors import InputError, listed, shown
from rl_envs._files.columns import canonical, check_distinct, lookup

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def as_messages(content: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def checked_messages(messages: Sequence[object]) -> list[Message]:
    """Each message with a known `role` and text as its `content`."""
    return [_message(number, message) for number, message in enumerate(messages, 1)]


def _message(number: int, message: object) -> Message:
    if not isinstance(message, dict) or not all(isinstance(key, str) for key in message):
        raise InputError(f"message {number} must have a role and a content, not {shown(message)}")
    check_distinct(message)
    fields = {canonical(key): value for key, value in message.items() if value is not None}
    role = fields.pop("role", None)
    content = fields.pop("content", "" if "tool_calls" in fields else None)
    if isinstance(content, list):
        parts = [lookup(part, "text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise InputError(f"message {number} holds media, and only text can be trained on")
        content = "".join(parts)
    if not isinstance(role, str) or not isinstance(content, str):
        raise InputError(
            f"message {number} must have text under 'role' and 'content'; it is {shown(message)}"
        )
    # Some chat templates drop a message of an unknown role without a word.
    if canonical(role) not in _ROLES:
        raise InputError(f"message {number} has the role {shown(role)}; use {listed(_ROLES)}")
    return {"role": canonical(role), "content": content, **fields}
