"""Rows of a CSV file as spreadsheets save it. Every cell stays text.

`csv` splits the cells. Its `Sniffer` cannot find a header under a title, and prose misleads its
guess at the delimiter, so both are found by looking for a column whose name we know.
"""

import csv
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from rl_envs._errors import InputError, listed, shown
from rl_envs._files import reading
from rl_envs._files.columns import canonical, check_distinct
from rl_envs._files.rows import Row, Rows

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_TITLE_LINES = 5
_LONGEST_HEADER = 100_000


@dataclass(frozen=True)
class _Header:
    index: int
    delimiter: str
    cells: list[str]


class CsvRows(Rows):
    """The rows under the header, which names a `required` column and perhaps a `likely` one."""

    def __init__(
        self, name: str, lines: Sequence[str], required: Collection[str], likely: Collection[str]
    ) -> None:
        self._name = name
        self._lines = array("q")
        self._cells: list[tuple[str, ...]] = []
        previous_limit = csv.field_size_limit(reading.MAX_ROW_SIZE)
        try:
            self._header = _find_header(name, lines, required, likely)
            self._read(lines)
        finally:
            csv.field_size_limit(previous_limit)
        self._check_widths()

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, index: int) -> Row:
        columns = self._header.cells
        cells = self._cells[index] + ("",) * len(columns)
        # A column may lack a name, as a data frame's index does.
        values = {column: cell for column, cell in zip(columns, cells, strict=False) if column}
        return f"{self._name}:{self._lines[index]}", values

    def sizes(self) -> list[int]:
        return [sum(map(len, cells)) for cells in self._cells]

    def in_arrow(self, start: int, stop: int) -> Any:
        import pyarrow

        columns = zip_longest(*self._cells[start:stop], fillvalue="")
        return pyarrow.table({str(at): column for at, column in enumerate(columns)})

    def _read(self, lines: Sequence[str]) -> None:
        """Keep the cells of each row that is neither blank nor the header again."""
        header = self._header
        # A space after the delimiter is layout if the header has one too, and otherwise is text.
        spaced = f"{header.delimiter} " in lines[header.index]
        body = (line + "\n" for line in lines[header.index + 1 :])
        reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
        line = first_line = header.index + 2
        try:
            for cells in reader:
                text = "".join(cells)
                if len(text) > reading.MAX_ROW_SIZE:
                    raise reading.row_too_large(f"{self._name}:{line}")
                if text.strip() and list(map(str.strip, cells)) != header.cells:
                    self._cells.append(tuple(cells))
                    self._lines.append(line)
                line = first_line + reader.line_num
        except csv.Error as error:
            if "field limit" in str(error):
                raise reading.row_too_large(f"{self._name}:{line}") from None
            raise InputError(
                f"{self._name}:{line}: a quoted cell is not closed where it should be ({error}); "
                'write a quote inside a cell as ""'
            ) from None

    def _check_widths(self) -> None:
        columns = self._header.cells
        delimiter = self._header.delimiter
        named_width = max(position for position, column in enumerate(columns, 1) if column)
        # Spare empty cells are harmless on every row. On some, they betray a cell that was split.
        width = max(len(columns), min(map(len, self._cells), default=0))
        for line, cells in zip(self._lines, self._cells, strict=True):
            if len(cells) == named_width:
                continue
            if len(cells) > width or any(map(str.strip, cells[named_width:])):
                raise InputError(
                    f"{self._name}:{line}: the row has {len(cells)} cells, but the header names "
                    f"{named_width}; put quotes round a cell that holds {delimiter!r}"
                )
            if len(cells) == 1:
                raise InputError(
                    f"{self._name}:{line}: the row has one cell, {shown(cells[0])}, but the header "
                    f"has {named_width}, separated by {delimiter!r}"
                )
        if self._cells and canonical(self._cells[-1][0].rstrip(": ")) in ("total", "grand_total"):
            raise InputError(
                f"{self._name}:{self._lines[-1]}: the last row looks like a spreadsheet's totals; "
                "delete it, or move it up if it is a prompt"
            )


def _find_header(
    name: str, lines: Sequence[str], required: Collection[str], likely: Collection[str]
) -> _Header:
    found = []
    widths: dict[str, list[int]] = {delimiter: [] for delimiter in _DELIMITERS}  # Of earlier lines.
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS if len(line) <= _LONGEST_HEADER else ():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [canonical(cell) for cell in cells]
            # Under a line as wide as itself, this may be a row whose cell happens to be `question`.
            width = max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)
            as_wide = sum(earlier >= width for earlier in widths[delimiter])
            # A label's name beside it allows one such line, a title. More are rows of a table.
            is_header = as_wide <= any(name in likely for name in names)
            if is_header and any(name in required for name in names):
                found.append(_Header(index, delimiter, [cell.strip() for cell in cells]))
            widths[delimiter].append(width)
    if not found:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{name}:1: no header in the first {_HEADER_WITHIN} lines names a prompt column "
            f"({listed(required)}); the file starts with {shown(first)}. Add a header, remove "
            "any title above it, or set prompt_key"
        )

    def likeness(header: _Header) -> tuple[bool, bool]:
        names = set(map(canonical, filter(None, header.cells)))
        return not names.isdisjoint(likely), len(names) > 1

    # A title such as "Question, answer pairs" can pass for a header; the real one is just below.
    header = max((h for h in found if h.index <= found[0].index + _TITLE_LINES), key=likeness)
    try:
        check_distinct(filter(None, header.cells))
    except InputError as error:
        raise InputError(f"{name}:{header.index + 1}: {error}") from None
    return header
