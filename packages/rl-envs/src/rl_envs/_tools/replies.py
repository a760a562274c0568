"""Split a response into its reasoning, its text and its tool calls."""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rl_envs._chat.adapting import function_of
from rl_envs._chat.chat import Chat, Codec, codec_of
from rl_envs._chat.conversation import decode_answer
from rl_envs._chat.reasoning import REASONING_TAG, opens_reasoning
from rl_envs._chat.template import Template
from rl_envs._episode import Answer
from rl_envs._tools.formats import ToolFormat
from rl_envs._tools.syntax import ToolCall, as_strict_json
from rl_envs._tools.toolbox import Toolbox
from rl_envs._user_code import Loader


@dataclass(frozen=True)
class Reply:
    """A response in its parts.

    Attributes:
        text: What is left without the reasoning and the calls.
        malformed: What is wrong with each call that could not be read. If no call could be, they
            all stay in `text`.
    """

    text: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    malformed: list[str] = field(default_factory=list)


def read_reply(
    chat: Chat,
    response: str | Sequence[int],
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] = (),
) -> Reply:
    """Read a response, as text or as sampled ids, in the format of the chat's model.

    `tools` are functions or JSON schemas. Without any, no call is looked for.

        for call in read_reply(chat, response, [add]).tool_calls:
            print(call.name, call.arguments)
    """
    codec = codec_of(chat)
    schemas = [
        Toolbox([tool], Loader(Path())).schemas[0]
        if callable(tool)
        else {"type": "function", "function": function_of(tool)}
        for tool in tools
    ]
    if (template := codec.template({"tools": schemas or None})) is None:
        raise codec.needs_template("replies")
    if not isinstance(response, str):
        response = decode_answer(codec, Answer(response), False)[0].whole
    return reader_for(codec, template, True).read(response, opens_reasoning(template.shortest))


class ReplyReader:
    """Reads the responses to one template, with its tools."""

    def __init__(self, codec: Codec, template: Template, reads_calls: bool) -> None:
        self._codec = codec
        has_tools = reads_calls and template.tools
        self._format = ToolFormat(codec, list(template.tools)) if has_tools else None
        # To a model whose template lacks them, such tags are text that an agent has asked for.
        self._tags = set(map(_kind, REASONING_TAG.finditer(template.source)))

    def read(self, whole: str, starts_inside: bool) -> Reply:
        reasoning, rest = self._split_reasoning(whole, starts_inside)
        text, found = self._format.split(rest) if self._format else (rest, [])
        found = list(map(as_strict_json, found))
        calls = [call for call in found if isinstance(call, ToolCall)]
        malformed = [fault for fault in found if isinstance(fault, str)]
        visible = self._codec.visible
        text = visible(text).strip() if calls else visible(rest)
        return Reply(text, visible(reasoning), calls, malformed)

    def with_ids(self, reply: Reply, seed: int) -> Reply:
        """With an id for each call that is the same in every run."""
        calls = []
        for index, call in enumerate(reply.tool_calls):
            digits = hashlib.sha256(f"{seed}/{index}".encode()).hexdigest()
            id_ = f"call_{digits[:24]}"
            if self._format and self._format.needs_ids:
                id_ = self._format.id_for(call, digits[:9])
            calls.append(replace(call, id=id_))
        return replace(reply, tool_calls=calls)

    def _split_reasoning(self, whole: str, starts_inside: bool) -> tuple[str, str]:
        tags = [tag for tag in REASONING_TAG.finditer(whole) if _kind(tag) in self._tags]
        leads = bool(tags) and not whole[: tags[0].start()].strip()
        opens = leads and tags[0]["open"]
        # Harmony opens its final channel whether or not any reasoning came first.
        if not (opens or starts_inside or (leads and _kind(tags[0]) == "harmony")):
            return "", whole
        start = tags[0].end() if opens else 0
        if (close := next((tag for tag in tags if not tag["open"]), None)) is None:
            return whole[start:].strip(), ""
        return whole[start : close.start()].strip(), whole[close.end() :].lstrip()


def _kind(tag: re.Match[str]) -> str:
    """The same for a tag that opens reasoning and for the one that closes it."""
    return "harmony" if tag[0].startswith(("<|end|>", "<|channel|>")) else tag[0].replace("/", "")


reader_for = functools.lru_cache(maxsize=256)(ReplyReader)
