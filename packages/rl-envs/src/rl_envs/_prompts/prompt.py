"""One row of a file, as a prompt."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rl_envs._errors import InputError, listed, shown
from rl_envs._files.columns import canonical, check_distinct, lookup
from rl_envs._files.rows import Row
from rl_envs._prompts.messages import Message, checked_messages

MAX_PROMPT_CHARACTERS = 4_000_000
ABSENT = object()

_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_OBJECTS = re.compile(r"\s*\[\s*\{")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)
_PLACE = re.compile(r"(?P<file>.+):(?:row )?(?P<line>\d+)")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Prompt:
    """What the model is asked, and whatever else its row of the file holds.

    Attributes:
        content: Text, or chat messages with a `role` and a `content` each.
        label: The expected answer as the file has it, or `None`.
        extra: Every column but the prompt's, under the file's own names.
        source: Where the row stands, such as `train.jsonl:12`.
        chat_template_kwargs: The row's own keywords for the chat template, `tools` among them.
    """

    content: str | list[Message]
    label: Any = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    source: str = "the prompt"
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def file(self) -> str | None:
        """The file in `source`, or `None` if it names no row of a file."""
        return place["file"] if (place := _PLACE.fullmatch(self.source)) else None

    @property
    def line(self) -> int | None:
        """The line of that file on which the row starts, or Parquet's row. The first is 1."""
        return int(place["line"]) if (place := _PLACE.fullmatch(self.source)) else None


@dataclass(frozen=True)
class Columns:
    """Which columns of a file may hold the prompt and the label."""

    prompt_keys: Sequence[str]
    label_keys: Sequence[str]
    format: Literal["json", "csv", "parquet"]
    whole: bool = False  # whether a conversation keeps its last answer

    def prompt(self, row: Row) -> Prompt:
        try:
            return self._prompt(*row)
        except InputError as error:
            raise InputError(f"{row[0]}: {error}") from None
        except RecursionError:
            raise InputError(f"{row[0]}: the row is nested too deeply") from None

    def _prompt(self, source: str, row: dict[str, Any]) -> Prompt:
        check_distinct(row)
        key, content = _choose(row, self.prompt_keys, "prompt")
        if key is None:
            raise InputError(f"the prompt ({listed(self.prompt_keys)}) is missing or empty")
        _, label = _choose(row, self.label_keys, "label")
        extra = {name: value for name, value in row.items() if canonical(name) != canonical(key)}
        for name, value in extra.items():
            if canonical(name) in _MEDIA and value and isinstance(value, list | dict | bytes):
                raise InputError(
                    f"the column {name!r} holds media, and only text can be trained on"
                )
        options = self._template_options(extra)

        is_conversation = canonical(key) == "messages"
        # JSON and Parquet can tell text from messages, and a CSV cell cannot.
        if isinstance(content, str) and (
            (is_conversation and _OBJECTS.match(content))
            or (self.format == "csv" and _MESSAGES.match(content))
        ):
            content = _from_json(content, f"{key} holds chat messages as")
        if isinstance(content, str):
            _check_text([content])
            return Prompt(content, label, extra, source, options)
        if not isinstance(content, list) or not content:
            raise InputError(f"the prompt must be text or a list of messages, not {shown(content)}")
        messages = checked_messages(self._as_written(content))
        # A whole conversation ends with the answer, which the model must not be shown.
        is_answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
        if is_conversation and is_answered and not self.whole:
            answer = messages.pop()["content"]
            if not self.label_keys and not _is_blank(answer):
                label = answer
        if messages[-1]["role"] == "assistant" and not self.whole:
            raise InputError(
                "the prompt ends with the assistant's turn, which the model is to write"
            )
        _check_text([message["content"] for message in messages])
        return Prompt(messages, label, extra, source, options)

    def _template_options(self, extra: Mapping[str, Any]) -> dict[str, Any]:
        columns = {canonical(name): value for name, value in extra.items()}
        options, tools = columns.get("chat_template_kwargs"), columns.get("tools")
        if _is_blank(options):
            options = {}
        elif isinstance(options, str):
            options = _from_json(options, "chat_template_kwargs is")
        if not isinstance(options, dict):
            raise InputError(f"chat_template_kwargs must be a JSON object, not {shown(options)}")
        if isinstance(tools, str) and _OBJECTS.match(tools):
            tools = _from_json(tools, "tools is")
        elif isinstance(tools, list):  # Of schemas, or of their JSON, since their shapes differ.
            tools = [
                _from_json(tool, "a tool is") if isinstance(tool, str) and tool[:1] == "{" else tool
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


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is ABSENT or (isinstance(value, float) and math.isnan(value))


def _choose(row: Mapping[str, Any], keys: Sequence[str], role: str) -> tuple[str | None, Any]:
    filled = {key: value for key in keys if not _is_blank(value := value_at(row, key))}
    key, value = next(iter(filled.items()), (None, None))
    if any(other != value for other in filled.values()):
        raise InputError(
            f"any of the columns {listed(filled)} could be the {role}, and they differ; "
            f"choose one with {role}_key"
        )
    return key, value


def _from_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{subject} text that is not valid JSON: {error}") from None


def _check_text(texts: Sequence[str]) -> None:
    if (size := sum(map(len, texts))) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"the prompt has {size:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}"
        )
    if all(map(_is_blank, texts)):
        raise InputError("the prompt's messages are all empty")
    if any(map(_SURROGATE.search, texts)):
        raise InputError("the prompt holds half of a character (a lone surrogate escape)")
