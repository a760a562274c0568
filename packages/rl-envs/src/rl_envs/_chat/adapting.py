"""Put into plain messages what a chat template has no place for: tools, calls and some roles.

Prompts, observations and demonstrations all pass through here, so a model is fine-tuned on the
very text that its episodes show it.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rl_envs._chat.call_forms import A_CALL
from rl_envs._chat.template import A_QUESTION, A_REPLY, Template
from rl_envs._prompts.images import followed_by
from rl_envs._prompts.messages import Message

_INSTRUCTIONS = "You can call these tools:\n{}\n\nTo call one, write\n{}"
_A_CALL = {"role": "assistant", "content": "", "tool_calls": [{}]}
_A_TOOL_TURN = [A_QUESTION, A_REPLY, {"role": "tool", "content": "?", "tool_call_id": "?"}]
# The role to try when a template lacks the first. Every template knows the user.
_NEXT_ROLE = {"developer": "system", "function": "tool", "ipython": "tool"}


def adapted_opening(template: Template, messages: Sequence[Message]) -> list[Message]:
    """A conversation from its start, with the tools described if the template will not do that."""
    if template.tools and not template.lists_tools:
        schemas = (json.dumps(function_of(tool), ensure_ascii=False) for tool in template.tools)
        instructions = _INSTRUCTIONS.format("\n".join(schemas), template.write_calls([A_CALL]))
        first, *others = messages
        if first["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": instructions}, *messages]
        elif instructions not in first["content"]:
            messages = [{**first, "content": f"{first['content']}\n\n{instructions}"}, *others]
    return adapted(template, messages, after=[])


def adapted(
    template: Template, messages: Sequence[Message], *, after: Sequence[Message]
) -> list[Message]:
    """The messages that follow those in `after`, in the roles and forms that the template knows."""
    result: list[Message] = []
    last_role = None  # What the last message was, if it has become the user's.
    for message in messages:
        role = message["role"]
        if message.get("tool_calls") and _wants_tagged_calls(template):
            message = _with_tagged_calls(template, message)
        elif role not in ("user", "assistant"):
            message = _in_known_role(template, message, [*after, *result])
        has_moved = message["role"] == "user" != role
        # Many templates insist that the user and the assistant take turns.
        if (has_moved or last_role) and result and message["role"] == result[-1]["role"] == "user":
            gap = "\n" if role == last_role == "tool" else "\n\n"
            result[-1] = followed_by(result[-1], gap, message)
        else:
            result.append(message)
        last_role = role if has_moved else None
    return result


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tool's schema, with or without the wrapper of OpenAI's API."""
    return tool["function"] if isinstance(tool.get("function"), Mapping) else tool


def _wants_tagged_calls(template: Template) -> bool:
    if not template.lists_tools:  # Then our instructions have asked for tags.
        return True
    # Some templates ask for tags themselves, and expect them in the message's text.
    return "<tool_call>" in template.source and not template.keeps([A_QUESTION, _A_CALL])


def _with_tagged_calls(template: Template, message: Message) -> Message:
    lines = [message["content"]] if message["content"] else []
    calls = map(function_of, message["tool_calls"])
    texts = [(call["name"], json.dumps(call["arguments"], ensure_ascii=False)) for call in calls]
    lines.append(template.write_calls(texts))
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**others, "content": "\n".join(lines)}


def _in_known_role(template: Template, message: Message, before: Sequence[Message]) -> Message:
    # Whether a role is known depends on its place: most templates take `system` only at the start.
    turn = next((one for one in reversed(before) if one["role"] == "assistant"), None)
    if turn is not None:
        before = [A_QUESTION, _A_CALL if turn.get("tool_calls") else A_REPLY]
    is_reply = _NEXT_ROLE.get(message["role"], message["role"]) == "tool"
    sequels: list[list[Message]] = [[] if is_reply else [A_QUESTION]]
    # Mistral v0.3's template writes a system message only while the user has the last word.
    if turn is None and template.tools and template.keeps(_A_TOOL_TURN):
        sequels.append(_A_TOOL_TURN)
    for role in (message["role"], _NEXT_ROLE.get(message["role"])):
        candidate = {**message, "role": role}
        if role and all(template.keeps([*before, candidate, *sequel]) for sequel in sequels):
            return candidate
    text = message["content"]
    text = f"<tool_response>{text}</tool_response>" if is_reply else text
    images = {"images": message["images"]} if "images" in message else {}
    return {"role": "user", "content": text, **images}
