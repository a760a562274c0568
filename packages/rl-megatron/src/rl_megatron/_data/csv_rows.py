"""Rows of a CSV file as spreadsheets save it. Every cell stays text."""

import csv
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from rl_megatron._data import files
from rl_megatron._data.columns import Row, canonical, check_distinct
from rl_megatron._errors import InputError, listed, shown

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_TITLE_LINES = 5
_LONGEST_HEADER = 100_000

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Header:
    index: int
    delimiter: str
    cells: list[str]


def csv_rows(
    name: str, lines: Iterable[str], required: Collection[str], likely: Collection[str]
) -> list[Row]:
    """The rows under the header, which names a `required` column and perhaps a `likely` one."""
    text = _decoded(name, list(lines))
    previous_limit = csv.field_size_limit(files.MAX_ROW_SIZE)
    try:
        return list(_rows(name, text, _find_header(name, text, required, likely)))
    finally:
        csv.field_size_limit(previous_limit)


def _decoded(name: str, lines: list[str]) -> list[str]:
    """Excel's plain "CSV" is in a Windows code page. Read the Western one; refuse the others."""
    bad = next((index for index, line in enumerate(lines) if not files.is_unicode(line)), None)
    if bad is None:
        return lines
    # Western text has accents between plain letters, other scripts have whole words of high
    # bytes, and a damaged UTF-8 file has some characters that did decode.
    unlike_western = re.compile("[\udc80-\udcff]{4}|[^\0-\x7f\udc80-\udcff]")
    if not any(map(unlike_western.search, lines)):
        raw = (line.encode(errors="surrogateescape") for line in lines)
        western = [line.decode("cp1252", errors="surrogateescape") for line in raw]
        if all(map(files.is_unicode, western)):
            _log.warning(
                "%s:%d: not UTF-8, so read as Windows-1252: %s. If that looks wrong, save the "
                "file as CSV (UTF-8).",
                name,
                bad + 1,
                shown(western[bad].strip()),
            )
            return western
    raise InputError(f"{name}:{bad + 1}: the line is not UTF-8; save the file as CSV (UTF-8)")


def _find_header(
    name: str, lines: list[str], required: Collection[str], likely: Collection[str]
) -> _Header:
    found = []
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        if len(line) > _LONGEST_HEADER:
            continue
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(canonical(cell) in required for cell in cells):
                found.append(_Header(index, delimiter, [cell.strip() for cell in cells]))
    if not found:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{name}:1: no header in the first {_HEADER_WITHIN} lines names a prompt column "
            f"({listed(required)}); the file starts with {shown(first)}. Add a header, or set "
            "prompt_key under [data]"
        )

    def likeness(header: _Header) -> tuple[bool, bool]:
        names = set(map(canonical, filter(None, header.cells)))
        return not names.isdisjoint(likely), len(names) > 1

    # A title such as "Question, answer pairs" can pass for a header; the real one is just below.
    return max((h for h in found if h.index <= found[0].index + _TITLE_LINES), key=likeness)


def _records(name: str, lines: list[str], header: _Header) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row that is neither blank nor the header again."""
    # A space after the delimiter is layout if the header has one too, and otherwise is text.
    spaced = f"{header.delimiter} " in lines[header.index]
    start = header.index + 1
    reader = csv.reader(
        lines[start:], delimiter=header.delimiter, skipinitialspace=spaced, strict=True
    )
    while True:
        source = f"{name}:{start + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise files.row_too_large(source) from None
            raise InputError(
                f"{source}: a quoted cell is not closed where it should be ({error}); "
                'write a quote inside a cell as ""'
            ) from None
        if cells is None:
            return
        if sum(map(len, cells)) > files.MAX_ROW_SIZE:
            raise files.row_too_large(source)
        stripped = [cell.strip() for cell in cells]
        if any(stripped) and stripped != header.cells:
            yield source, cells


def _rows(name: str, lines: list[str], header: _Header) -> Iterator[Row]:
    columns = header.cells
    try:
        check_distinct(filter(None, columns))
    except InputError as error:
        raise InputError(f"{name}:{header.index + 1}: {error}") from None
    records = list(_records(name, lines, header))
    named_width = max(position for position, column in enumerate(columns, 1) if column)
    # Spare empty cells are harmless on every row. On some, they betray a cell that was split.
    width = max(len(columns), min((len(cells) for _, cells in records), default=0))
    for source, cells in records:
        if len(cells) > width or any(cell.strip() for cell in cells[named_width:]):
            raise InputError(
                f"{source}: the row has {len(cells)} cells, but the header names {named_width}; "
                f"put quotes round a cell that holds {header.delimiter!r}"
            )
        if len(cells) == 1 < named_width:
            raise InputError(
                f"{source}: the row has one cell, {shown(cells[0])}, but the header has "
                f"{named_width}, separated by {header.delimiter!r}"
            )
        cells += [""] * (named_width - len(cells))
        # A column may lack a name, as a data frame's index does.
        yield source, {column: cell for column, cell in zip(columns, cells, strict=False) if column}
    if records and canonical(records[-1][1][0].rstrip(": ")) in ("total", "grand_total"):
        raise InputError(
            f"{records[-1][0]}: the last row looks like a spreadsheet's totals; "
            "delete it, or move it up if it is a prompt"
        )
