"""A row as a prompt, from the columns that slime, verl, TRL, ShareGPT and Alpaca use."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rl_envs._errors import InputError, listed, shown
from rl_envs._files.columns import canonical, check_distinct, lookup
from rl_envs._files.rows import Row
from rl_envs._files.shapes import SURROGATE
from rl_envs._prompts.images import IMAGE_COLUMNS, MARK, column_images, images_of, place
from rl_envs._prompts.messages import Message, as_messages, checked_messages, from_json
from rl_envs._prompts.prompt import Prompt

MAX_PROMPT_CHARACTERS = 4_000_000
ABSENT = object()

Format = Literal["json", "csv", "parquet"]

_MEDIA = ("video", "videos", "audio", "audios")
_RARE_COLUMNS = {*_MEDIA, *IMAGE_COLUMNS, "completion", "chat_template_kwargs", "tools"}
_LIST = re.compile(r'\s*\[\s*["{\]]')
_OBJECTS = re.compile(r"\s*\[\s*\{")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|tool_calls)["']\s*:""", re.IGNORECASE)


@dataclass(frozen=True)
class Columns:
    """Which columns of a file may hold the prompt and the label.

    Attributes:
        question_keys: Columns whose text the prompt must hold, if it is not one of them.
        is_alpaca: Whether an `instruction` is followed by its `input`.
        whole: Whether a conversation keeps its last answer.
        text_only: Whether a URL is an image only if the prompt has a place for it.
        folder: Where images' relative paths start.
    """

    prompt_keys: Sequence[str]
    label_keys: Sequence[str]
    question_keys: Sequence[str]
    is_alpaca: bool
    format: Format
    whole: bool
    text_only: bool
    folder: Path

    def prompt(self, row: Row) -> Prompt:
        try:
            return self._prompt(*row)
        except InputError as error:
            raise InputError(f"{row[0]}: {error}") from None
        except RecursionError:
            raise InputError(f"{row[0]}: the row is nested too deeply") from None

    def may_disagree(self, example: Prompt) -> bool:
        """Whether a row could be refused because two of its columns differ."""
        keys = {
            *self.prompt_keys,
            *(self.question_keys if _lacks_user(example.content) else ()),
        }
        return len(keys - {"input"} if self.is_alpaca else keys) > 1 or len(self.label_keys) > 1

    def _prompt(self, source: str, row: dict[str, Any]) -> Prompt:
        names = check_distinct(row)
        key, content = self._content(row)
        _, label = _choose(row, self.label_keys, "label")
        extra = dict(row)
        extra.pop(names.get(canonical(key), key), None)
        if self.whole:
            label = self._decoded(label, "the label")
        options = {}
        if not _RARE_COLUMNS.isdisjoint(names) or images_of(content):
            check_no_media(extra)
            if self.whole and (name := names.get("completion")) in extra:
                extra[name] = self._decoded(extra[name], name)
            options = self._template_options(extra)
            content = self._with_images(content, extra)
        if isinstance(content, str):
            check_text([content])
            return Prompt(content, label, extra, source, options, row)

        # A whole conversation ends with the answer, which the model must not be shown.
        if content[-1]["role"] == "assistant" and not self.whole:
            if len(content) > 1 and _is_conversation(key):
                answer = content.pop()["content"]
                if not self.label_keys and not is_blank(answer):
                    label = answer
            if content[-1]["role"] == "assistant":
                raise InputError(
                    "the prompt ends with the assistant's turn, which the model is to write"
                )
        check_text([message["content"] for message in content])
        return Prompt(content, label, extra, source, options, row)

    def _with_images(
        self, content: str | list[Message], columns: Mapping[str, Any]
    ) -> str | list[Message]:
        """The prompt with the images of its row's column in their places."""
        cells = {name: x for name, x in columns.items() if canonical(name) in IMAGE_COLUMNS}
        for name, cell in cells.items():
            if isinstance(cell, str) and _LIST.match(cell):  # as a CSV cell has to
                cells[name] = from_json(cell, f"the column {name!r} holds")
        messages = as_messages(content)
        has_places = bool(cells) and any(MARK in message["content"] for message in messages)
        images = column_images(cells, self.folder, has_places)
        # Text data often links to a thumbnail or a source, which is no part of the question.
        are_links = self.text_only and not has_places and all(type(x.source) is str for x in images)
        if images and not are_links:
            return place(messages, images)
        if None in images_of(content):
            raise InputError("an image part has no image, and the row has no column 'images'")
        return content

    def _content(self, row: Mapping[str, Any]) -> tuple[str, str | list[Message]]:
        """The prompt's column, and the prompt."""
        is_alpaca = self.is_alpaca and not is_blank(lookup(row, "instruction"))
        keys = [key for key in self.prompt_keys if not (is_alpaca and key == "input")]
        key, content = _choose(row, keys, "prompt")
        if key is None:
            raise InputError(f"the prompt ({listed(self.prompt_keys)}) is missing or empty")
        content = self._decoded(content, key)
        if isinstance(content, list) and content:
            content = checked_messages(content, self.folder)
        elif not isinstance(content, str):
            raise InputError(f"the prompt must be text or a list of messages, not {shown(content)}")
        elif is_alpaca:
            content = _with_input(content, row)
        for other in self.question_keys if _lacks_user(content) else ():
            question = lookup(row, other)
            if isinstance(question, str) and not _holds(content, question):
                raise _ambiguous([key, other], "prompt")
        before = []
        if is_alpaca or canonical(key) == "conversations":
            before = earlier_messages(row)
        elif isinstance(system := lookup(row, "system"), str) and not _holds(content, system):
            before = [{"role": "system", "content": system}]
        if before:
            messages = as_messages(content)
            content = messages if messages[: len(before)] == before else before + messages
        return key, content

    def _decoded(self, value: Any, key: str) -> Any:
        """JSON and Parquet can tell text from messages, and a CSV cell cannot."""
        if isinstance(value, str) and (
            (_is_conversation(key) and _OBJECTS.match(value))
            or (self.format == "csv" and _MESSAGES.match(value))
        ):
            return from_json(value, f"{key} holds chat messages as")
        return self._as_written(value)

    def _template_options(self, extra: Mapping[str, Any]) -> dict[str, Any]:
        columns = {canonical(name): value for name, value in extra.items()}
        options = columns.get("chat_template_kwargs")
        tools = columns.get("tools")
        if is_blank(options):
            options = {}
        elif isinstance(options, str):
            options = from_json(options, "chat_template_kwargs is")
        if not isinstance(options, dict):
            raise InputError(f"chat_template_kwargs must be a JSON object, not {shown(options)}")
        if isinstance(tools, str) and _OBJECTS.match(tools):
            tools = from_json(tools, "tools is")
        elif isinstance(tools, dict) and tools.keys() & {"function", "parameters"}:
            tools = [self._as_written(tools)]
        elif isinstance(tools, list):  # Of schemas, or of their JSON, since their shapes differ.
            tools = [
                from_json(tool, "a tool is") if isinstance(tool, str) and tool[:1] == "{" else tool
                for tool in self._as_written(tools)
            ]
        # Any other `tools` column is data for the reward alone.
        has_schemas = isinstance(tools, list) and {type(tool) for tool in tools} == {dict}
        return self._as_written(options) | ({"tools": tools} if has_schemas else {})

    def _as_written(self, value: Any) -> Any:
        """Parquet gives each object the keys of all the others in its column, as nulls."""
        if self.format != "parquet":
            return value
        if isinstance(value, dict):
            return {key: self._as_written(item) for key, item in value.items() if item is not None}
        return list(map(self._as_written, value)) if isinstance(value, list) else value


def value_at(row: Mapping[str, Any], key: str) -> Any:
    """The value under a key such as `a.b`, or `ABSENT`."""
    value = lookup(row, key, ABSENT)
    if value is ABSENT and "." in key:
        outer, inner = key.split(".", 1)
        if isinstance(nested := lookup(row, outer), dict):
            return value_at(nested, inner)
    return value


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is ABSENT or (isinstance(value, float) and math.isnan(value))


def _choose(row: Mapping[str, Any], keys: Sequence[str], role: str) -> tuple[str | None, Any]:
    filled = {key: value for key in keys if not is_blank(value := value_at(row, key))}
    key, value = next(iter(filled.items()), (None, None))
    if any(other != value for other in filled.values()):
        raise _ambiguous(list(filled), role)
    return key, value


def _ambiguous(keys: Sequence[str], role: str) -> InputError:
    return InputError(
        f"any of the columns {listed(keys)} could be the {role}, and they differ; "
        f"choose one with {role}_key"
    )


def _is_conversation(key: str) -> bool:
    return canonical(key) in ("messages", "conversations")


def _words(text: str) -> str:
    return " ".join(text.split())


def _lacks_user(content: str | list[Message]) -> bool:
    """Whether nothing marks a part of it as the question."""
    return isinstance(content, str) or all(message["role"] != "user" for message in content)


def _holds(content: str | list[Message], text: str) -> bool:
    return any(_words(text) in _words(message["content"]) for message in as_messages(content))


def _with_input(instruction: str, row: Mapping[str, Any]) -> str:
    """Alpaca's `input`, which Dolly calls `context`, is the other half of the prompt."""
    for key in ("input", "context"):
        if is_blank(text := lookup(row, key)) or text == instruction:
            continue
        if not isinstance(text, str | int | float):
            raise _ambiguous(["instruction", key], "prompt")
        instruction += f"\n\n{text}"
    return instruction


def earlier_messages(row: Mapping[str, Any]) -> list[Message]:
    """The `system` and the `history` that Alpaca's and ShareGPT's rows may keep apart."""
    system = lookup(row, "system")
    messages = [] if is_blank(system) else [{"role": "system", "content": system}]
    history = [] if is_blank(history := lookup(row, "history")) else history
    history = from_json(history, "history is") if isinstance(history, str) else history
    for pair in history if isinstance(history, list) else [history]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(
                f"history must hold pairs of a question and a reply, not {shown(pair)}"
            )
        messages += [
            {"role": "user", "content": pair[0]},
            {"role": "assistant", "content": pair[1]},
        ]
    return checked_messages(messages)


def check_no_media(columns: Mapping[str, Any]) -> None:
    for name, value in columns.items():
        if canonical(name) in _MEDIA and value and isinstance(value, list | dict | bytes):
            raise InputError(
                f"the column {name!r} holds media, and only text and images can be trained on"
            )


def check_text(texts: Sequence[str]) -> None:
    if (size := sum(map(len, texts))) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"the prompt has {size:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}"
        )
    if all(map(is_blank, texts)):
        raise InputError("the prompt's messages are all empty")
    if not all(map(str.isascii, texts)) and any(map(SURROGATE.search, texts)):
        raise InputError("the prompt holds half of a character (a lone surrogate escape)")
