"""Rows of JSON: one object a line, or else an array or a series of indented objects.

`json` parses every row. Arrow's reader cannot: it gives no line for a row, and wants one type for
a column, so it refuses labels that are sometimes numbers and sometimes text.
"""

import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rl_envs._errors import InputError, shown
from rl_envs._files import reading
from rl_envs._files.rows import Row, Rows

_MOST_BRACKETS = 500
_NEXT_ROW = re.compile(r"[^\s,]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {shown(key)} is given twice")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


class JsonRows(Rows):
    """The objects in a file's lines. Each is kept as its text."""

    def __init__(self, name: str, lines: Sequence[str]) -> None:
        self._name = name
        self._lines = array("q")
        self._texts: list[str] = []
        for number, line in enumerate(lines, 1):
            if line[:1] == "{" and line[-1] == "}" and '}{"' not in line:  # As nearly all are.
                self._texts.append(line)
                self._lines.append(number)
            elif not self._texts and (line.strip() == "{" or line.lstrip().startswith("[")):
                self._add_all(number, "\n".join(lines[number - 1 :]))
                break
            else:
                self._add_all(number, line.rstrip())

    def _add_all(self, first_line: int, text: str) -> None:
        for line, own_text, _ in _objects(self._name, first_line, text):
            self._texts.append(own_text)
            self._lines.append(line)

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> Row:
        row, *others = self._at(index)
        if others:
            raise InputError(f"{row[0]}: the line holds several rows; put each on its own line")
        return row

    def __iter__(self) -> Iterator[Row]:
        for index in range(len(self)):
            yield from self._at(index)

    def _at(self, index: int) -> list[Row]:
        text = self._texts[index]
        try:
            values, end = _DECODER.raw_decode(text)
            if end == len(text):
                return [(f"{self._name}:{self._lines[index]}", values)]
        except (ValueError, RecursionError):
            pass  # `_objects` says what is wrong, and where.
        found = _objects(self._name, self._lines[index], text)
        return [(f"{self._name}:{line}", values) for line, _, values in found]

    def sizes(self) -> list[int]:
        return list(map(len, self._texts))

    def in_arrow(self, start: int, stop: int) -> Any:
        import pyarrow.json

        texts = self._texts[start:stop]
        data = "\n".join(texts).encode()
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) % 2**31)
        # Arrow's parser recurses, so a row of many thousand brackets would crash the process.
        long_rows = [text for text in texts if len(text) > _MOST_BRACKETS]
        if any(text.count("[") + text.count("{") > _MOST_BRACKETS for text in long_rows):
            return None
        # Arrow reads ahead on a thread. If that held Python's bytes, it would need the interpreter
        # to free them, which aborts a process that is exiting.
        copy = pyarrow.BufferOutputStream()
        copy.write(data)
        try:
            table = pyarrow.json.read_json(pyarrow.BufferReader(copy.getvalue()), options)
        except pyarrow.ArrowException:
            return None
        return table if len(table) == stop - start and table.num_columns else None


def _objects(name: str, first_line: int, text: str) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """The objects in a text, each after the line on which it starts and its own text."""
    line = first_line
    start = position = 0
    in_array = False
    while found := _NEXT_ROW.search(text, position):
        position = found.start()
        if text[position] == ("]" if in_array else "["):
            position += 1
            in_array = not in_array
            continue
        line += text.count("\n", start, position)
        start = position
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
            raise InputError(f"{name}:{line}: the row is nested too deeply") from None
        except ValueError as error:
            raise InputError(f"{name}:{line}: {error}") from None
        if position - start > reading.MAX_ROW_SIZE:
            raise reading.row_too_large(f"{name}:{line}")
        if not isinstance(value, dict):
            raise InputError(f"{name}:{line}: a row must be a JSON object, not {shown(value)}")
        yield line, text[start:position], value
    if in_array:
        raise InputError(f"{name}:{line}: not valid JSON: the array is cut short")
