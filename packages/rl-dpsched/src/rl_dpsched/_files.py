"""Lengths and rollout ids from the files that people have: JSON, JSON Lines, tables and lists.

`json` and `csv` parse the rows. `csv.Sniffer` cannot find a header under a title, and takes a digit
for the delimiter of a single column, so we look for the header by the length's name.
"""

import csv
import json
import re
import reprlib
from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rl_dpsched._checks import MAX_LENGTH
from rl_dpsched._text import COMMENT, read_text

# Where a row keeps its length, in order of preference. A list counts as its size.
_LENGTH_FIELDS = ("total_length", "tokens", "input_ids", "num_tokens", "length")
# 1200, 1200.0, 1,200, or numpy.savetxt's form. 1.200 is ambiguous, and 1.23E+03 has lost digits.
_NUMBER = re.compile(
    r"\+?(?P<whole>\d{1,18})([.,](0|00|0{4,}))?"
    r"|(?P<grouped>[1-9]\d{0,2}([,'\u2019 \xa0\u202f]\d{3})+)"
    r"|(?P<float>\d\.\d{9,}[eE]\+?\d{1,2})"
)
# In a list, what could as well be one length of under ten million.
_COMMAS = re.compile(r'(?<![\d,"])([1-9]\d{0,2},\d{3}|[1-9],\d{3},\d{3})(?!,?\d)')

# A place in the file, for messages, and what stands there.
Rows = Iterator[tuple[str, Any]]


def read_samples(path: Path, field: str | None = None) -> tuple[list[int], list[Hashable]]:
    """Each sample's length and rollout id. `field` names the length's field or column."""
    names = (field,) if field else _LENGTH_FIELDS
    text = read_text(path)
    lengths: list[int] = []
    ids: list[Hashable] = []
    try:
        bare = COMMENT.sub("", text)
        is_json = bare.lstrip().startswith(("{", "["))
        for where, row in _json_rows(bare, names) if is_json else _text_rows(text, names):
            key = None
            if isinstance(row, dict):
                key = _field(row, "rollout_id")
                row = _field(row, *names)
                if row is None:
                    raise ValueError(
                        f"{where} has no {_wanted(names)}. Text must be tokenized first"
                    )
            lengths.append(_length(where, row))
            # 7, 7.0 and "7" are one id. A sample without one is a rollout of its own.
            ids.append(len(ids) if key is None else str(_whole(key)).strip())
    except (ValueError, csv.Error, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    if not lengths:
        raise ValueError(f"{path} has no samples")
    return lengths, ids


def _json_rows(text: str, names: tuple[str, ...]) -> Rows:
    """The rows of JSON Lines, or the entries of a single JSON document."""
    documents = _json_documents(text)
    first = list(islice(documents, 2))
    entries: Any = first[0][1]
    if len(first) == 1 and isinstance(whole := entries, dict):
        fields = ("total_lengths", "lengths", "samples", *(names if len(names) == 1 else ()))
        name = next((name for name in fields if isinstance(_field(whole, name), list)), None)
        entries = None if name is None else _field(whole, name)
        ids = _field(whole, "rollout_ids", "rollout_indices")
        if entries is not None and name != "samples" and ids is not None:
            if not isinstance(ids, list) or len(ids) != len(entries):
                raise ValueError(f"there is not one rollout id for each entry of {name}")
            entries = [{names[0]: n, "rollout_id": i} for n, i in zip(entries, ids, strict=True)]
    if len(first) > 1 or entries is None:
        return chain(first, documents)
    return ((f"entry {number}", entry) for number, entry in enumerate(entries, 1))


def _json_documents(text: str) -> Rows:
    # `json.loads` takes one document, and a row may be indented over several lines.
    decoder = json.JSONDecoder()
    content = re.compile(r"\S")
    line = 1
    start = 0
    end = 0
    while found := content.search(text, end):
        line = line + text.count("\n", start, found.start())
        start = found.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
        yield f"line {line}", document


def _text_rows(text: str, names: tuple[str, ...]) -> Rows:
    """The rows of a table whose header names the length, or else bare lengths."""
    csv.field_size_limit(MAX_LENGTH)  # A cell of token ids can be very long.
    lines = text.split("\n")
    wanted = set(map(_plain, names))
    for number, line in enumerate(lines[:50]):
        if re.match(r"\s*#(?!\s*[,;\t|])", line):
            continue
        below = next(filter(str.strip, islice(lines, number + 1, None)), "").split()
        for delimiter in ",;\t| ":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            named = [_plain(cell) in wanted for cell in header]
            if delimiter == " " and len(header) > 1:
                # A title may mention a length too, so a header with spaces must match the next row.
                fits = len(below) == len(list(filter(None, header)))
                named = [fits and a and b.isdigit() for a, b in zip(named, below, strict=False)]
            if any(named):
                return _table_rows(lines, number + 1, [cell.strip() for cell in header], delimiter)
    return _bare_lengths(lines, names)


def _table_rows(lines: list[str], start: int, header: list[str], delimiter: str) -> Rows:
    for name in (*_LENGTH_FIELDS, "rollout_id"):
        if list(map(_plain, header)).count(_plain(name)) > 1:
            raise ValueError(f"line {start} has two columns named {name}")
    body = (line + "\n" for line in lines[start:])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in reader:
        where = f"line {start + reader.line_num}"
        cells = [cell.strip() for cell in row]
        if (
            not any(cells)
            or cells == header
            or (cells[0][:1] == "#" and len(row) < max(2, len(header)))
        ):
            continue
        if any(cells[len(header) :]):
            raise ValueError(f"{where} has more cells than the header's {len(header)}")
        if cells[0].lower() in ("total", "sum"):
            raise ValueError(f"{where} looks like a row of totals; remove it")
        yield where, dict(zip(header, cells, strict=False))


def _bare_lengths(lines: list[str], names: tuple[str, ...]) -> Rows:
    cell = re.compile(r'(?<=")[1-9]\d{0,2},\d{3}(?=")|[^,;\s"]+(?:[\xa0\u202f]\d{3}\b)*')
    rows = [(f"line {n}", line.partition("#")[0]) for n, line in enumerate(lines, 1)]
    rows = [row for row in rows if cell.search(row[1])]
    for where, line in rows:
        cells = cell.findall(line)
        if not cells[0].lstrip("+-")[:1].isdigit() or (len(cells) > 1 and len(rows) > 1):
            raise ValueError(
                f"{where} is not one length, and no header has {_wanted(names)}, or give one "
                "number a line, without commas"
            )
        if unclear := _COMMAS.search(line):
            raise ValueError(
                f"{where}: the comma in {unclear[0]} may group digits or part lengths; remove it, "
                "or put a space after it"
            )
        yield from ((where, each) for each in cells)


def _length(where: str, value: Any) -> int:
    length = value
    if isinstance(value, list) and not any(isinstance(x, list | dict) for x in value[:1]):
        length = len(value)
    elif isinstance(value, str) and re.fullmatch(r"\s*\[[\d,\s]*\]\s*", value):
        length = len(re.findall(r"\d+", value))
    elif isinstance(value, str) and (number := _NUMBER.fullmatch(value.strip())):
        length = float(number["whole"] or number["float"] or re.sub(r"\D", "", number["grouped"]))
    if type(length := _whole(length)) is not int or not 0 < length <= MAX_LENGTH:
        raise ValueError(
            f"{where}: {reprlib.repr(value)} is not a length; "
            f"give a whole number from 1 to {MAX_LENGTH}, in plain digits"
        )
    return length


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _field(row: dict[str, Any], *names: str) -> Any:
    """The first of these fields that is filled in, whatever its case and spacing."""
    filled = {_plain(key): value for key, value in row.items() if value not in (None, "")}
    return next((filled[key] for key in map(_plain, names) if key in filled), None)


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _wanted(names: tuple[str, ...]) -> str:
    return f"{' or '.join(names)}; name the field with --length-field"
