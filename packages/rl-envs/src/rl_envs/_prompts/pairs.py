"""Rows with a chosen and a rejected answer, as TRL, UltraFeedback and HH-RLHF store them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from rl_envs._errors import InputError, listed, shown
from rl_envs._files.columns import canonical, check_distinct, lookup
from rl_envs._files.finding import find_files
from rl_envs._prompts.layouts import (
    Columns,
    check_no_media,
    check_text,
    earlier_messages,
    is_blank,
    value_at,
)
from rl_envs._prompts.messages import Message, as_messages, checked_messages
from rl_envs._prompts.prompt import Prompt
from rl_envs._prompts.sequences import joined
from rl_envs._prompts.table import QUESTIONS, Table, Tiers

_SIDES = ("chosen", "rejected")
# UltraFeedback's `messages` repeats the chosen side, so it counts only where there is no other.
_PROMPT_TIERS = (("prompt", "instruction", "input"), QUESTIONS, ("messages", "conversations"))
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_REPLY = "\n\nAssistant:"

Side = str | list[Message]


@dataclass(frozen=True, kw_only=True)
class Pair(Prompt):
    """A prompt with two answers. `content` is what they share, and each side is what follows it.

    Attributes:
        is_cut: Whether `content` is only the start of two texts, and no message of a user.
    """

    chosen: Side
    rejected: Side
    is_cut: bool = False

    def as_chat(self) -> list[Message] | None:
        """`content` as messages, if it is a transcript of `Human:` and `Assistant:` turns."""
        text = self.content
        if not (isinstance(text, str) and _SPEAKER.match(text) and text.rstrip().endswith(_REPLY)):
            return None
        _, *parts = _SPEAKER.split(text)
        turns = zip(parts[0:-2:2], parts[1:-2:2], strict=True)
        return checked_messages([{"role": who, "content": said.strip()} for who, said in turns])


def read_pairs(
    path: str | os.PathLike[str],
    *,
    prompt_key: str | None = None,
    encoding: str | None = None,
    text_only: bool = False,
) -> Sequence[Prompt]:
    """The `Pair`s of files that `read_prompts` could open. They need no column for the prompt."""
    required = *_tiers(prompt_key), _SIDES
    tables = (Table.of_file(place, encoding, required, ()) for place in find_files(path))
    return joined([_pairs(table, prompt_key, text_only) for table in tables])


def read_dataset_pairs(
    name: str,
    config: str | None,
    *,
    split: str | None,
    revision: str | None,
    prompt_key: str | None,
    text_only: bool = False,
) -> Sequence[Prompt]:
    """The `Pair`s of a data set that `read_dataset` could open."""
    return _pairs(Table.of_dataset(name, config, split, revision), prompt_key, text_only)


def _tiers(prompt_key: str | None) -> Tiers:
    return _PROMPT_TIERS if prompt_key is None else ((prompt_key,),)


def _pairs(table: Table, prompt_key: str | None, text_only: bool) -> Sequence[Prompt]:
    if not table.checked:
        raise InputError(f"{table.name}: there are no pairs in the file")
    if len(table.present([_SIDES])) < 2:
        source, row = table.checked[0]
        raise InputError(
            f"{source}: a pair needs the columns 'chosen' and 'rejected'. The columns are "
            f"{listed(row)}"
        )
    if not (keys := table.present(_tiers(prompt_key))) and prompt_key is not None:
        raise table.no_column("prompt", prompt_key)
    return table.prompts(
        _PairColumns,
        prompt_keys=keys,
        label_keys=(),
        question_keys=[] if prompt_key else table.present([QUESTIONS]),
        is_alpaca=prompt_key is None and "instruction" in keys,
        whole=True,
        text_only=text_only,
    )


class _PairColumns(Columns):
    def _prompt(self, source: str, row: dict[str, Any]) -> Pair:
        check_distinct(row)
        check_no_media(row)
        chosen, rejected = (self._side(row, key) for key in _SIDES)
        key, given = "", None
        if not all(is_blank(value_at(row, name)) for name in self.prompt_keys):
            key, given = self._content(row)
        is_cut = False
        content: Side
        if _is_conversation(chosen) or _is_conversation(rejected):
            content, chosen, rejected = _cut_messages(chosen, rejected, given)
        elif isinstance(chosen, str) and isinstance(rejected, str) and _SPEAKER.match(chosen):
            content, chosen, rejected = _cut_transcripts(chosen, rejected, given)
        elif given is not None:
            content = _without_answer(given, chosen)
        elif isinstance(chosen, str) and isinstance(rejected, str):
            content, chosen, rejected = _cut_texts(chosen, rejected)
            is_cut = True
        else:
            raise InputError("the pair has two answers and no prompt")
        if not is_cut and not _SPEAKER.match(str(content)) and (before := earlier_messages(row)):
            messages = as_messages(content)
            content = messages if messages[0]["role"] == before[0]["role"] else before + messages
        if chosen and rejected:  # the others are counted and left out
            sides = (content, chosen, rejected)
            check_text([message["content"] for side in sides for message in as_messages(side)])
        used = {*_SIDES, canonical(key)}
        extra = {name: value for name, value in row.items() if canonical(name) not in used}
        options = self._template_options(extra)
        content = self._with_images(content, extra)
        return Pair(
            content, None, extra, source, options, chosen=chosen, rejected=rejected, is_cut=is_cut
        )

    def _side(self, row: Mapping[str, Any], key: str) -> Side:
        value = self._decoded(lookup(row, key), key)
        if is_blank(value) or value == []:
            return ""
        if isinstance(value, str | int | float):
            return str(value)
        if not isinstance(value, list | dict):
            raise InputError(f"{key} must be text or a list of messages, not {shown(value)}")
        try:
            return checked_messages(value if isinstance(value, list) else [value], self.folder)
        except InputError as error:
            raise InputError(f"{key} must be text or a list of messages: {error}") from None


def _is_conversation(side: Side) -> bool:
    """Whether it has its own opening, and is not only the assistant's reply."""
    return isinstance(side, list) and side[0]["role"] != "assistant"


def _cut_messages(chosen: Side, rejected: Side, given: Side | None) -> tuple[Side, Side, Side]:
    """The conversations' shared messages, and each one's rest."""
    whole = [
        side for side in (chosen, rejected) if isinstance(side, list) and _is_conversation(side)
    ]
    shared = 0
    for first, second in zip(whole[0], whole[-1], strict=False):
        if first != second:
            break
        shared += 1
    # Where one is all shared, its last reply is still its answer.
    if any(len(side) == shared and side[-1]["role"] == "assistant" for side in whole):
        shared -= 1
    opening = whole[0][:shared]
    chosen, rejected = (side[shared:] if side in whole else side for side in (chosen, rejected))
    if not opening or any(side and _is_conversation(side) for side in (chosen, rejected)):
        raise InputError(
            f"chosen and rejected part at message {shared + 1}, which is not the assistant's, so "
            "they do not answer the same prompt"
        )
    return _left_out(given, opening) + opening, chosen, rejected


def _left_out(given: Side | None, opening: list[Message]) -> list[Message]:
    """What the prompt's column has before the sides begin: a system message, or earlier turns."""
    if not isinstance(given, list):
        return []
    if given[-len(opening) :] == opening:
        return given[: -len(opening)]
    if opening[0]["role"] == "system":
        return []
    before = list(takewhile(lambda message: message != opening[0], given))
    if len(before) == len(given) and given[-1]["role"] == "user":
        before.pop()  # the sides' own question, in other words
    return before


def _without_answer(given: Side, chosen: Side) -> Side:
    """A column of messages may end with a copy of the chosen answer."""
    reply = [{"role": "assistant", "content": chosen}] if isinstance(chosen, str) else chosen
    is_copied = len(given) > len(reply) and given[-len(reply) :] == reply
    return given[: -len(reply)] if is_copied else given


def _cut_transcripts(chosen: str, rejected: str, given: Side | None) -> tuple[Side, Side, Side]:
    """HH-RLHF's sides are whole dialogues, which part in one of the assistant's turns."""
    shared = os.path.commonprefix([chosen, rejected or chosen])  # noqa: RUF071 (texts)
    if (at := shared.rfind(_REPLY)) >= 0:
        at += len(_REPLY)
        return chosen[:at], chosen[at:], rejected[at:]
    if given is None:
        raise InputError("chosen and rejected part before the assistant's first turn")
    return given, chosen, rejected


def _cut_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The cut falls before a space, since tokenizers keep a space with the word after it."""
    if chosen == rejected or not (chosen and rejected):
        return chosen or rejected, chosen, rejected  # it is counted and left out
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (texts)
    spaces = [found.start() for found in re.finditer(r"(?<=\S)\s", shared)]
    at = spaces[-1] if spaces else len(shared)
    if not shared[:at].strip():
        raise InputError("the pair has no prompt, and chosen and rejected do not start alike")
    return shared[:at], chosen[at:], rejected[at:]
