"""Rows of JSON: one object a line, or else an array or a series of indented objects."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from rl_megatron._data import files
from rl_megatron._data.columns import Row
from rl_megatron._errors import InputError, shown

_NEXT_ROW = re.compile(r"[^\s,]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {shown(key)} is given twice")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def json_rows(name: str, lines: Iterable[str]) -> Iterator[Row]:
    numbered = _unicode_lines(name, lines)
    first = True
    for number, line in numbered:
        start = line.strip()
        if first and (start == "{" or start.startswith("[")):
            yield from _rows(name, number, "".join(chain([line], (rest for _, rest in numbered))))
        elif start:
            first = False
            yield from _rows(name, number, line.rstrip())


def _unicode_lines(name: str, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, 1):
        if not files.is_unicode(line):
            raise InputError(f"{name}:{number}: the line is not UTF-8; save the file as UTF-8")
        yield number, line


def _rows(name: str, first_line: int, text: str) -> Iterator[Row]:
    """The objects in a text, each with the line on which it starts."""
    line, counted, position, in_array = first_line, 0, 0, False
    while found := _NEXT_ROW.search(text, position):
        position = found.start()
        if text[position] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
            continue
        line, counted = line + text.count("\n", counted, position), position
        source = f"{name}:{line}"
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
            near = shown(text[max(position, error.pos - 10) : error.pos + 30])
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}, near {near}"
            cause = "the row is cut short" if cut else cause
            raise InputError(
                f"{name}:{first_line + error.lineno - 1}: not valid JSON: {cause}"
            ) from None
        except RecursionError:
            raise InputError(f"{source}: the row is nested too deeply") from None
        except ValueError as error:
            raise InputError(f"{source}: {error}") from None
        if position - counted > files.MAX_ROW_SIZE:
            raise files.row_too_large(source)
        if not isinstance(value, dict):
            raise InputError(f"{source}: a row must be a JSON object, not {shown(value)}")
        yield source, value
    if in_array:
        raise InputError(f"{name}:{line}: not valid JSON: the array is cut short")
