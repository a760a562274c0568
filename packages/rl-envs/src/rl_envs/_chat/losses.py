"""The one check that a chat template has written all of a conversation.

Templates skip what they do not know without a word, and they also trim and escape what they keep.
So we do not search the real text. We render a conversation of the same outline, in which every part
is a unique mark, and look for the marks. The answer then holds for every row with that outline.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rl_envs._prompts.messages import Message

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ID_KEYS = ("name", "tool_call_id")
_ID = "a1b2c3d4e"  # Mistral's templates take only ids of nine letters and digits.


class Outline(NamedTuple):
    """All that a template may go by when it chooses to skip a message."""

    role: str
    has_text: bool
    calls: int
    keys: tuple[str, ...]


def outline(messages: Sequence[Message]) -> tuple[Outline, ...]:
    return tuple(map(_outline_of, messages))


def _outline_of(message: Message) -> Outline:
    if len(message) == 2:  # Only a role and a text. This runs several times in every turn.
        return _plain_outline(message["role"])
    calls = len(message.get("tool_calls") or ())
    keys = tuple(filter(message.get, _ID_KEYS + _REASONING_KEYS))
    return Outline(message["role"], bool(message["content"]) or not calls, calls, keys)


@functools.cache
def _plain_outline(role: str) -> Outline:
    return Outline(role, True, 0, ())


def stand_in(one: Outline, text: str) -> Message:
    """A message with this outline."""
    message: Message = {"role": one.role, "content": text, **dict.fromkeys(one.keys, _ID)}
    for _ in range(one.calls):
        function = {"name": _ID, "arguments": {"value": _ID}}
        call = {"type": "function", "id": _ID, "function": function}
        message.setdefault("tool_calls", []).append(call)
    return message


def first_lost(render: Callable[[list[Message]], str], outlines: Sequence[Outline]) -> str | None:
    """The first part of such a conversation that `render` leaves out, in words."""
    parts: dict[str, str] = {}

    def mark(part: str) -> str:
        parts[text := f"mark{len(parts)}x"] = part
        return text

    messages = []
    for one in outlines:
        text = mark(f"the text of a message of the role {one.role!r}") if one.has_text else ""
        messages.append(stand_in(one, text))
        for call in messages[-1].get("tool_calls", ()):
            call["function"]["name"] = mark("a tool call")
            call["function"]["arguments"]["value"] = mark("the arguments of a tool call")
    # To drop the reasoning of earlier turns is a template's right, so only the last one's counts.
    messages[-1] |= {key: mark(f"a turn's {key}") for key in _REASONING_KEYS if key in messages[-1]}
    text = render(messages)
    return next((part for wanted, part in parts.items() if wanted not in text), None)
