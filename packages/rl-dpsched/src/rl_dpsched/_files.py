"""Lengths and rollout ids from the files that people have: JSON, JSON Lines, tables and lists."""

import codecs
import csv
import io
import json
import re
import reprlib
from collections.abc import Hashable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rl_dpsched._checks import MAX_LENGTH

# Where a row keeps its length, in order of preference. A list counts as its size.
_LENGTH_FIELDS = ("total_length", "tokens", "input_ids", "num_tokens", "length")
_LIST_FIELDS = ("total_lengths", "lengths", "samples")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,'\u2019 \xa0\u202f]\d{3})+")
_WHOLE = re.compile(r"\+?(\d{1,18})(?:[.,](?:0|00|0{4,}))?")
# What numpy.savetxt writes. A spreadsheet's 1.23E+03 has lost digits, so it does not match.
_SCIENTIFIC = re.compile(r"\d\.\d{9,}[eE]\+?\d{1,2}")
_COMMENT = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)
_HEADER_LINES = 50

# A place in the file, for messages, and what stands there.
Rows = Iterator[tuple[str, Any]]


def read_samples(path: Path, field: str | None = None) -> tuple[list[int], list[Hashable]]:
    """Each sample's length and rollout id. `field` names the length's field or column."""
    names = (_plain(field),) if field else _LENGTH_FIELDS
    text = _read_text(path)
    lengths: list[int] = []
    ids: list[Hashable] = []
    try:
        bare = _COMMENT.sub("", text)
        is_json = bare.lstrip().startswith(("{", "["))
        for where, row in _json_rows(bare, names) if is_json else _text_rows(text, names):
            rollout = None
            if isinstance(row, dict):
                row = {_plain(key): value for key, value in row.items()}
                rollout, row = row.get("rollout_id"), _length_field(where, row, names)
            lengths.append(_length(where, row))
            # A sample without an id is a rollout of its own.
            ids.append(len(ids) if rollout in (None, "") else _id_text(rollout))
    except (ValueError, csv.Error, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    if not lengths:
        raise ValueError(f"{path} has no samples")
    return lengths, ids


def read_config(path: Path) -> Any:
    """A Hugging Face `config.json`, or the one in a model's folder."""
    path = path / "config.json" if path.is_dir() else path
    try:
        return json.loads(_COMMENT.sub("", _read_text(path)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if not wide and (b"\0" in start or start.startswith((b"PAR1", b"\x1f\x8b", b"\x80"))):
            raise ValueError(
                f"{path} is not UTF-8 text; save its lengths one a line, or as CSV or JSON Lines"
            )
        data = start + file.read()
    try:
        text = data.decode("utf-16" if wide else "utf-8")
    except UnicodeDecodeError:
        # Lengths and field names are ASCII in every legacy code page, and ids only need to differ.
        text = data.decode("latin-1")
    text = re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*)\n```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def _json_rows(text: str, names: tuple[str, ...]) -> Rows:
    """The rows of JSON Lines, or the entries of a single JSON document."""
    documents = _json_documents(text)
    first = list(islice(documents, 2))
    entries = _entries(first[0][1], names) if len(first) == 1 else None
    if entries is None:
        return chain(first, documents)
    return ((f"entry {number}", entry) for number, entry in enumerate(entries, 1))


def _json_documents(text: str) -> Rows:
    decoder, content = json.JSONDecoder(), re.compile(r"\S")
    line, start, end = 1, 0, 0
    while found := content.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
        yield f"line {line}", document


def _entries(document: Any, names: tuple[str, ...]) -> list[Any] | None:
    """The samples that a document lists, or None if it is one sample."""
    if isinstance(document, list):
        return document
    fields = {_plain(key): value for key, value in document.items()}
    for name in _LIST_FIELDS + (names if names != _LENGTH_FIELDS else ()):
        if not isinstance(entries := fields.get(name), list):
            continue
        ids = fields.get("rollout_ids", fields.get("rollout_indices"))
        if ids is None or name == "samples":
            return entries
        if not isinstance(ids, list) or len(ids) != len(entries):
            raise ValueError(f"there is not one rollout id for each entry of {name}")
        return [{names[0]: n, "rollout_id": key} for n, key in zip(entries, ids, strict=True)]
    return None


def _text_rows(text: str, names: tuple[str, ...]) -> Rows:
    """The rows of a table whose header names the length, or else bare lengths."""
    # A column of prompts or token ids can be far longer than the csv module expects.
    csv.field_size_limit(MAX_LENGTH)
    lines = text.split("\n")
    for number, line in enumerate(lines[:_HEADER_LINES]):
        if line.lstrip().startswith("#") and not re.match(r"\s*#\s*[,;\t|]", line):
            continue
        following = next(filter(str.strip, islice(lines, number + 1, None)), "")
        for delimiter in ",;\t| ":
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            header = [_plain(cell) for cell in next(reader, [])]
            # A title may mention a length too, so a header with spaces must match the next row.
            aligned = len(header) == 1 or delimiter != " " or _is_aligned(header, following, names)
            if aligned and set(header) & set(names):
                return _table_rows(lines, number + 1, header, delimiter)
    return _bare_lengths(lines, names)


def _is_aligned(header: list[str], row: str, names: tuple[str, ...]) -> bool:
    cells = row.split()
    pairs = zip(header, cells, strict=False)
    return len(cells) == len(list(filter(None, header))) and any(
        name in names and cell.isdigit() for name, cell in pairs
    )


def _table_rows(lines: list[str], start: int, header: list[str], delimiter: str) -> Rows:
    for name in (*_LENGTH_FIELDS, "rollout_id"):
        if header.count(name) > 1:
            raise ValueError(f"line {start} has two columns named {name}")
    body = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    titles = [cell.strip() for cell in next(csv.reader([lines[start - 1]], reader.dialect))]
    for row in reader:
        where, cells = f"line {start + reader.line_num}", [cell.strip() for cell in row]
        is_comment = len(cells) < max(2, len(header)) and cells and cells[0].startswith("#")
        if not any(cells) or is_comment or cells == titles:
            continue
        if any(cells[len(header) :]):
            raise ValueError(f"{where} has more cells than the header's {len(header)}")
        if cells[0].lower() in ("total", "sum"):
            raise ValueError(f"{where} looks like a row of totals; remove it")
        yield where, dict(zip(header, cells, strict=False))


def _bare_lengths(lines: list[str], names: tuple[str, ...]) -> Rows:
    rows = [
        (f"line {number}", cells)
        for number, line in enumerate(lines, 1)
        if (cells := re.findall(r'[^,;\s"]+', line.partition("#")[0]))
    ]
    for where, cells in rows:
        if not cells[0].lstrip("+-")[:1].isdigit() or (len(cells) > 1 and len(rows) > 1):
            raise ValueError(
                f"{where} is not one length, and no header names a column {_either(names)}; "
                "give one plain number a line, or name the column with --length-field"
            )
        yield from ((where, cell) for cell in cells)


def _length_field(where: str, row: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if row.get(name) not in (None, ""):
            return row[name]
    raise ValueError(
        f"{where} has no {_either(names)}; name the field with --length-field. "
        "Text must be tokenized first"
    )


def _length(where: str, value: Any) -> int:
    length = value
    if isinstance(value, str):
        digits = value.strip()
        if digits.startswith("["):
            # Token ids in a cell, unless they were printed with a gap.
            if re.fullmatch(r"\[[\d,\s]*\]", digits):
                length = len(re.findall(r"\d+", digits))
        elif match := _WHOLE.fullmatch(digits):
            length = int(match[1])
        elif _GROUPED.fullmatch(digits):
            length = int(re.sub(r"\D", "", digits))
        elif _SCIENTIFIC.fullmatch(digits):
            length = float(digits)
    elif isinstance(value, list) and not any(isinstance(x, list | dict) for x in value[:1]):
        length = len(value)
    if isinstance(length, float) and length.is_integer():
        length = int(length)
    if type(length) is not int or not 0 < length <= MAX_LENGTH:
        raise ValueError(
            f"{where}: {reprlib.repr(value)} is not a length; "
            f"give a whole number from 1 to {MAX_LENGTH}, in plain digits"
        )
    return length


def _id_text(value: Any) -> str:
    """An id as text, so that 7, 7.0 and "7" meet."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    """A field's name with its case and spacing evened out."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())
    return re.sub(r"[\s_-]+", "_", words).lower()


def _either(names: tuple[str, ...]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
