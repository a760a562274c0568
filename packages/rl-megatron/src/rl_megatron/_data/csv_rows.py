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

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Header:
    index: int
    delimiter: str
    cells: list[str]


def csv_rows(name: str, lines: Iterable[str], wanted: Collection[str]) -> Iterator[Row]:
    """The rows under the header, which is the first line to name a `wanted` column."""
    text = _decoded(name, list(lines))
    previous_limit = csv.field_size_limit(files.MAX_ROW_SIZE)
    try:
        return iter(list(_rows(name, text, _find_header(name, text, wanted))))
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


def _find_header(name: str, lines: list[str], wanted: Collection[str]) -> _Header:
    found = []
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(canonical(cell) in wanted for cell in cells):
                found.append(_Header(index, delimiter, [cell.strip() for cell in cells]))
    if not found:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{name}:1: no header in the first {_HEADER_WITHIN} lines names a prompt column "
            f"({listed(wanted)}); the file starts with {shown(first)}. Add a header, or set "
            "prompt_key under [data]"
        )
    # A lone "Question" above "question,answer" is a title.
    return next((header for header in found if sum(map(bool, header.cells)) > 1), found[0])


def _rows(name: str, lines: list[str], header: _Header) -> Iterator[Row]:
    columns = header.cells
    try:
        check_distinct(filter(None, columns))
    except InputError as error:
        raise InputError(f"{name}:{header.index + 1}: {error}") from None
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
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or (stripped == columns and len(columns) > 1):
            continue
        if sum(map(len, cells)) > files.MAX_ROW_SIZE:
            raise files.row_too_large(source)
        # The first column may lack a name, as a data frame's index does.
        for position, cell in enumerate(stripped):
            if cell and position and not any(columns[position:]):
                raise InputError(
                    f"{source}: cell {position + 1}, {shown(cell)}, is past the header's last "
                    f"column; put quotes round a cell that holds {header.delimiter!r}"
                )
        if len(cells) == 1 and sum(map(bool, columns)) > 1:
            raise InputError(
                f"{source}: the row has one cell, {shown(cells[0])}, but the header has "
                f"{len(columns)}, separated by {header.delimiter!r}"
            )
        cells += [""] * (len(columns) - len(cells))
        yield source, {column: cell for column, cell in zip(columns, cells, strict=False) if column}
