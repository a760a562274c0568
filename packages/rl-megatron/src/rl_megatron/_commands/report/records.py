"""Rows of `samples.jsonl` as the page lays them out: conversations, in parts."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rl_envs.support import CALL_TAGS, MARK, REASONING_TAG
from rl_megatron._data.sample import is_finite
from rl_megatron._logs.excerpts import Message, as_conversation, conversation
from rl_megatron._logs.reading import Row

Part = tuple[str, str]
"""A kind ("text", "reasoning" or "call"), and its text as it was written, with any tags.

An "image" has its digest in place of a text.
"""

_TAG = re.compile(f"(?P<call>{'|'.join(map(re.escape, CALL_TAGS))})|{REASONING_TAG.pattern}")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_NUMBERS = ("step", "reward", "advantage", "tokens")
_OF_THE_PROMPT = ("group_index", "source", "data_source", "file", "line", "label")
_LAID_OUT = {*_NUMBERS, *_OF_THE_PROMPT, "prompt", "response", "rejected", "messages", "truncated"}


def group_record(rows: Sequence[Row]) -> dict[str, Any]:
    """Episodes of one prompt. The opening messages that they share are given once."""
    conversations = [conversation(row) for row in rows]
    opening, shared = conversations[0]
    for messages, first_turn in conversations:
        shared = min(shared, first_turn)
        shared = next((at for at in range(shared) if messages[at] != opening[at]), shared)
    first = rows[0]
    opening = opening[:shared]
    prompt = as_conversation(first.get("prompt"), "user")
    # An environment or an agent may show the model something else than the row's prompt.
    if first.get("messages") and prompt and prompt[-1] not in opening:
        opening = [{"role": "prompt", "content": prompt[-1].get("content")}, *opening]
    episodes = []
    for row, (messages, _) in zip(rows, conversations, strict=True):
        episodes.append(_episode(row, messages[shared:]))
        if rejected := as_conversation(row.get("rejected"), "assistant"):
            episodes[-1]["title"] = "chosen"
            episodes.append(_episode({"step": row["step"]}, rejected) | {"title": "rejected"})
    return {
        "step": first["step"],
        "about": {name: _text(first[name]) for name in _OF_THE_PROMPT if _has(first, name)},
        "opening": list(map(_message, opening)),
        "episodes": episodes,
    }


def _episode(row: Row, messages: Sequence[Message]) -> dict[str, Any]:
    return {name: row[name] for name in _NUMBERS if is_finite(row.get(name))} | {
        "truncated": row.get("truncated") is True,
        "facts": {
            name: _text(row[name]) for name in row if name not in _LAID_OUT and _has(row, name)
        },
        "messages": list(map(_message, messages)),
    }


def _has(row: Row, name: str) -> bool:
    return row.get(name) is not None


def _message(message: Message) -> dict[str, Any]:
    role = _text(message.get("role", ""))
    parts = [("reasoning", _text(message[key])) for key in _REASONING_KEYS if message.get(key)]
    content = message.get("content")
    for piece in content if isinstance(content, list) else [content]:
        is_text_block = isinstance(piece, Mapping) and piece.get("type") == "text"
        text = "" if piece is None else _text(piece.get("text") if is_text_block else piece)
        parts += reply_parts(text) if role == "assistant" else _with_images(text, message)
    calls = message.get("tool_calls") or []
    for call in calls if isinstance(calls, list) else [calls]:
        parts.append(
            ("call", _text(call.get("function", call) if isinstance(call, dict) else call))
        )
    name = {"name": _text(message["name"])} if message.get("name") else {}
    return {"role": role, **name, "parts": [part for part in parts if part[1].strip()]}


def _with_images(text: str, message: Message) -> list[Part]:
    images = message.get("images")
    if not isinstance(images, list) or not images:
        return [("text", text)]
    # An observation that the model never saw is cut short, and may have lost some marks.
    first, *others = text.split(MARK, len(images))
    parts = [("text", first)]
    for digest, after in itertools.zip_longest(images, others, fillvalue=""):
        parts += ("image", _text(digest)), ("text", after)
    return parts


def image_digests(record: Mapping[str, Any]) -> list[str]:
    """Of the images that a group's record shows."""
    messages = itertools.chain(record["opening"], *(x["messages"] for x in record["episodes"]))
    return [text for message in messages for kind, text in message["parts"] if kind == "image"]


def reply_parts(text: str) -> list[Part]:
    """Cut a reply into reasoning, tool calls and other text. Joined, they are the reply."""
    parts: list[Part] = []
    at = 0
    while tag := _TAG.search(text, at):
        if tag["call"]:
            closer = CALL_TAGS[tag["call"]]
            found = text.find(closer, tag.end()) if closer else -1
            end = len(text) if found < 0 else found + len(closer)
            parts += ("text", text[at : tag.start()]), ("call", text[tag.start() : end])
        elif tag["open"]:
            end = next(_ends_of_reasoning(text, tag.end()), len(text))
            parts += ("text", text[at : tag.start()]), ("reasoning", text[tag.start() : end])
        else:  # The chat template opened it, so all of the reply so far was reasoning.
            end = tag.end()
            parts = [("reasoning", text[:end])]
        at = end
    return [part for part in (*parts, ("text", text[at:])) if part[1]]


def _ends_of_reasoning(text: str, start: int) -> Iterator[int]:
    return (tag.end() for tag in REASONING_TAG.finditer(text, start) if not tag["open"])


def _text(value: Any) -> str:
    """Numbers too, since JavaScript would round a long one."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def shortened(value: Any, longest: int) -> Any:
    """A record in which each text that is too long keeps only its two ends, and says so."""
    if isinstance(value, dict):
        return {key: shortened(one, longest) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [shortened(one, longest) for one in value]
    if not isinstance(value, str) or len(value) <= longest:
        return value
    gap = f"[the report leaves out {len(value) - longest:,} characters here]"
    return f"{value[: longest // 2]}\n{gap}\n{value[-longest // 2 :]}"
