"""Read prompts from the files that slime, verl, TRL and spreadsheets keep them in."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from rl_megatron._data.columns import Row, canonical, check_distinct, lookup
from rl_megatron._data.csv_rows import csv_rows
from rl_megatron._data.files import UserFile, is_unicode, open_file
from rl_megatron._data.json_rows import json_rows
from rl_megatron._data.parquet_rows import parquet_rows
from rl_megatron._errors import InputError, listed, shown, suggestion

MAX_PROMPT_CHARACTERS = 4_000_000

_Tiers = Sequence[Sequence[str]]

# The first tier that a file has is used. Within a tier no name outranks another, so two that
# differ are refused: Alpaca's `input`, for one, is only half of its prompt.
_PROMPT_TIERS = (("prompt", "input", "messages", "instruction"), ("question", "problem", "query"))
_LABEL_TIERS = (
    ("reward_model.ground_truth",),
    ("label", "answer", "ground_truth"),
    ("expected_answer", "correct_answer", "final_answer"),
    ("solution", "target", "expected"),
)
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ABSENT = object()


@dataclass(frozen=True)
class Prompt:
    """One row of a prompt file.

    Attributes:
        content: Text, or chat messages with a `role` and a `content` each.
        label: The expected answer as the file has it, or `None`.
        extra: Every column but the prompt's, under the file's own names.
        source: Where the row stands, such as `train.jsonl:12`.
    """

    content: str | list[dict[str, str]]
    label: Any
    extra: Mapping[str, Any]
    source: str


def read_prompts(
    path: str | os.PathLike[str], *, prompt_key: str | None = None, label_key: str | None = None
) -> list[Prompt]:
    """The prompts of a JSON Lines, Parquet or CSV file, in the file's order.

    The keys name the columns where the usual names do not; `a.b` reaches into a nested one.
    Raises `InputError` with the file, line and cause of the first fault.
    """
    prompt_tiers = _PROMPT_TIERS if prompt_key is None else ((prompt_key,),)
    label_tiers = _LABEL_TIERS if label_key is None else ((label_key,),)
    with open_file(path) as file:
        rows = list(_rows(file, prompt_tiers, label_tiers))
    if not rows:
        raise InputError(f"{file.name}: there are no prompts in the file")

    prompt_keys, label_keys = _present(rows, prompt_tiers), _present(rows, label_tiers)
    if not prompt_keys:
        raise _no_column(rows[0], "prompt", prompt_key)
    if not label_keys and label_key is not None:
        raise _no_column(rows[0], "label", label_key)
    prompts = []
    for source, row in rows:
        try:
            prompts.append(_prompt(source, row, prompt_keys, label_keys))
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
    return prompts


def _rows(file: UserFile, prompt_tiers: _Tiers, label_tiers: _Tiers) -> Iterable[Row]:
    if file.format == "parquet":
        return parquet_rows(file)
    if file.format != "text":
        raise InputError(f"{file.name}: prompts must be in JSON Lines, Parquet or CSV")
    lines, head = file.lines(), []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    else:
        return []
    suffix = os.path.splitext(file.name.lower().removesuffix(".gz"))[1]
    looks_like_json = suffix not in (".csv", ".tsv") and head[-1].lstrip().startswith(("{", "["))
    if looks_like_json or suffix in (".jsonl", ".json", ".ndjson"):
        return json_rows(file.name, chain(head, lines))
    prompt_columns = [canonical(key) for key in chain(*prompt_tiers)]
    label_columns = [canonical(key) for key in chain(*label_tiers)]
    return csv_rows(file.name, chain(head, lines), prompt_columns, label_columns)


def _at(row: Mapping[str, Any], key: str) -> Any:
    value = lookup(row, key, _ABSENT)
    if value is _ABSENT and "." in key:
        outer, inner = key.split(".", 1)
        if isinstance(nested := lookup(row, outer), dict):
            return _at(nested, inner)
    return value


def _present(rows: Sequence[Row], tiers: _Tiers) -> list[str]:
    """Chosen for the whole file, so that a row with a gap never falls back on another column."""
    columns = {canonical(name) for name in {name for _, row in rows for name in row}}

    def has(key: str) -> bool:
        if canonical(key) in columns:
            return True
        if canonical(key.split(".")[0]) in columns:
            for source, row in rows:
                try:
                    if _at(row, key) is not _ABSENT:
                        return True
                except InputError as error:
                    raise InputError(f"{source}: {error}") from None
        return False

    return next(filter(None, (list(filter(has, tier)) for tier in tiers)), [])


def _no_column(first: Row, role: str, key: str | None) -> InputError:
    source, row = first
    if key is None:
        problem = f"no {role} column; name it with {role}_key under [data]"
    else:
        problem = f"no column {key!r} for {role}_key{suggestion(key, row)}"
    return InputError(f"{source}: {problem}. The columns are {listed(row)}")


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is _ABSENT or (isinstance(value, float) and math.isnan(value))


def _choose(row: Mapping[str, Any], keys: Sequence[str], role: str) -> tuple[str | None, Any]:
    filled = {key: value for key in keys if not _is_blank(value := _at(row, key))}
    key, value = next(iter(filled.items()), (None, None))
    if any(other != value for other in filled.values()):
        raise InputError(
            f"any of the columns {listed(filled)} could be the {role}, and they differ; "
            f"choose one with {role}_key under [data]"
        )
    return key, value


def _prompt(
    source: str, row: dict[str, Any], prompt_keys: Sequence[str], label_keys: Sequence[str]
) -> Prompt:
    check_distinct(row)
    key, content = _choose(row, prompt_keys, "prompt")
    if key is None:
        raise InputError(f"the prompt ({listed(prompt_keys)}) is missing or empty")
    _, label = _choose(row, label_keys, "label")
    extra = {name: value for name, value in row.items() if canonical(name) != canonical(key)}
    for name, value in extra.items():
        if canonical(name) in _MEDIA and value and isinstance(value, list | dict | bytes):
            raise InputError(f"the column {name!r} holds media, and only text can be trained on")

    is_conversation = canonical(key) == "messages"
    if isinstance(content, str) and is_conversation:
        content = _from_cell(content)
    if isinstance(content, str):
        _check_text([content])
        return Prompt(content, label, extra, source)
    if not isinstance(content, list) or not content:
        raise InputError(f"the prompt must be text or a list of messages, not {shown(content)}")
    messages = [_message(number, message) for number, message in enumerate(content, 1)]
    # A whole conversation ends with the answer, which the model must not be shown.
    if is_conversation and len(messages) > 1 and messages[-1]["role"] == "assistant":
        answer = messages.pop()["content"]
        if not label_keys and not _is_blank(answer):
            label = answer
    if messages[-1]["role"] == "assistant":
        raise InputError("the prompt ends with the assistant's turn, which the model is to write")
    _check_text([message["content"] for message in messages])
    return Prompt(messages, label, extra, source)


def _from_cell(text: str) -> Any:
    """Messages that a spreadsheet or a text column holds as JSON."""
    if not text.lstrip().startswith("[{"):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"messages is text that is not valid JSON: {error}") from None


def _message(number: int, message: object) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise InputError(f"message {number} must have a role and a content, not {shown(message)}")
    check_distinct(message)
    # Parquet gives every message the keys of all the others, as nulls.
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


def _check_text(texts: Sequence[str]) -> None:
    if (size := sum(map(len, texts))) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"the prompt has {size:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}"
        )
    if all(map(_is_blank, texts)):
        raise InputError("the prompt's messages are all empty")
    if not all(map(is_unicode, texts)):
        raise InputError("the prompt holds half of a character (a lone surrogate escape)")
