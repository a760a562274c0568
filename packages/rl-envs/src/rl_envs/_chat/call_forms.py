"""Tool calls as text and as structure, for the chat templates that take only one of the two.

An episode knows a turn as the text that the model wrote. The templates of gpt-oss and Gemma 4 write
a tool's reply only after a structured call. Others cannot write a call at all, or, like DeepSeek's,
never tell the model of its tools.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence

from rl_envs._chat.reasoning import final_part
from rl_envs._prompts.messages import Message
from rl_envs._tools.syntax import DEEPSEEK_SEP, Malformed, ToolCall, read_calls

# Takes each call's name, and its arguments as JSON.
CallWriter = Callable[[Sequence[tuple[str, str]]], str]

A_CALL = "NAME", '{"PARAMETER": VALUE}'


def _deepseek(words: str) -> str:
    """One of DeepSeek's tokens, with its full-width bars and SentencePiece's spaces."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


DEEPSEEK_CALL = _deepseek("tool call begin")
DEEPSEEK_CALL_END = _deepseek("tool call end")
# The model names the tool after the channel, and its template before.
HARMONY_CALLS = "<|channel|>commentary to=functions.", "to=functions."
_OPENER = re.compile("|".join(map(re.escape, (*HARMONY_CALLS, "<|tool_call>"))))
_HARMONY_HEADER = re.compile(r"(?:<\|channel\|>\w+)?<\|message\|>")


def call_writer(source: str, added_tokens: Collection[str]) -> CallWriter:
    """DeepSeek's own form if the model has its tokens, which its distilled models lack."""
    if DEEPSEEK_CALL not in source or DEEPSEEK_CALL not in added_tokens:
        return _tagged
    is_fenced = "```json" in source  # before V3.1

    def write(calls: Sequence[tuple[str, str]]) -> str:
        form = "function{sep}{}\n```json\n{}\n```" if is_fenced else "{}{sep}{}"
        bodies = (form.format(*call, sep=DEEPSEEK_SEP) for call in calls)
        text = ("\n" * is_fenced).join(DEEPSEEK_CALL + x + DEEPSEEK_CALL_END for x in bodies)
        return _deepseek("tool calls begin") + text + _deepseek("tool calls end")

    return write


def _tagged(calls: Sequence[tuple[str, str]]) -> str:
    return "\n".join(
        f'<tool_call>{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": {arguments}}}'
        "</tool_call>"
        for name, arguments in calls
    )


def needs_calls(source: str) -> bool:
    """Whether the template is Harmony's or Gemma 4's."""
    return "<|call|>" in source or "<|tool_call>" in source


def with_structured_calls(messages: Sequence[Message]) -> list[Message]:
    """The messages, with each turn that the model wrote split into its text and its calls."""
    result = list(messages)
    for at, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("tool_calls"):
            continue
        end = at + 1
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        text, calls = _split(message["content"], has_replies=end > at + 1)
        result[at] = {**message, "content": text}
        for number, reply in enumerate(messages[at + 1 : end]):
            # A malformed call has a reply too, and the template needs something to attach it to.
            named = ToolCall(reply.get("name") or "unknown", {})
            call = (calls[number] if number < len(calls) else None) or named
            id_ = f"call{number}"
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"type": "function", "id": id_, "function": function}
            result[at]["tool_calls"] = [*result[at].get("tool_calls", ()), entry]
            result[at + 1 + number] = {**reply, "name": call.name, "tool_call_id": id_}
    return result


def _split(response: str, *, has_replies: bool) -> tuple[str, list[ToolCall | None]]:
    """The text before the calls, less any reasoning, which these templates drop from past turns.

    A malformed call is `None`, so that each later one stays in line with its reply.
    """
    if "<|channel" in response:
        response = final_part(response)
    openers = list(_OPENER.finditer(response)) if has_replies else []
    calls: list[ToolCall | None] = []
    for opener in openers:
        try:
            found, _ = read_calls(response, opener.end(), {})
            calls += [x if isinstance(x, ToolCall) else None for x in found]
        except Malformed:
            calls.append(None)
    text = response[: openers[0].start()].rstrip() if openers else response
    return _HARMONY_HEADER.sub("", text), calls
