"""One file or data set: which reader it needs, which rows are checked, and its columns."""

import heapq
import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

from rl_envs._errors import InputError, listed, suggestion
from rl_envs._files.columns import canonical
from rl_envs._files.csv_rows import CsvRows
from rl_envs._files.dataset_rows import DatasetRows
from rl_envs._files.json_rows import JsonRows
from rl_envs._files.parquet_rows import ParquetRows
from rl_envs._files.reading import read_file
from rl_envs._files.rows import Rows
from rl_envs._files.shapes import first_of_each_shape
from rl_envs._prompts.layouts import ABSENT, Columns, Format, value_at
from rl_envs._prompts.prompt import Prompt
from rl_envs._prompts.sequences import LazyPrompts

CHECKED_WHOLE = 100_000
QUESTIONS = ("question", "problem", "query")

_SPOT_CHECKS = 500  # Of the longest rows, and of some evenly spread, beside one of each shape.
_ENCODING_ADVICE = (
    "save it as UTF-8, or name its encoding with data.encoding (read_prompts' `encoding`), such "
    'as "cp1252" for Western Windows'
)

# Names for a column. The first tier that a file has is used. Within a tier no name outranks
# another, so two that differ are refused.
Tiers = Sequence[Sequence[str]]


class Table:
    """`before` counts the rows of earlier files, since many small ones make a large set.

    Attributes:
        checked: The rows that are checked now: all, or of a large file some of each shape.
    """

    def __init__(self, name: str, rows: Rows, format: Format, place: Path, before: int) -> None:
        self.name = name
        self.rows = rows
        self._format = format
        place = place.expanduser().absolute()
        self._folder = place if os.path.isdir(place) else place.parent
        self._is_large = len(rows) > max(
            CHECKED_WHOLE - before, min(CHECKED_WHOLE, 2 * _SPOT_CHECKS)
        )
        self.checked = [rows[index] for index in _spots(rows)] if self._is_large else list(rows)
        self._names = set(map(canonical, set().union(*(row for _, row in self.checked))))

    @classmethod
    def of_file(
        cls, path: Path, encoding: str | None, required: Tiers, likely: Tiers, before: int = 0
    ) -> Self:
        """A CSV file's header names a `required` column, and perhaps a `likely` one."""
        file = read_file(path)
        if file.format == "parquet":
            return cls(file.name, ParquetRows(file, as_typed=True), "parquet", path, before)
        if file.format != "text":
            raise InputError(f"{file.name}: prompts must be in JSON Lines, Parquet or CSV")
        suffix = os.path.splitext(file.name.lower().removesuffix(".gz"))[1]
        is_json = suffix in (".jsonl", ".json", ".ndjson")
        is_csv = suffix in (".csv", ".tsv")
        lines = file.lines(encoding, advice=_ENCODING_ADVICE)
        first = next(filter(None, map(str.strip, lines)), "")
        if is_json or not first or (not is_csv and first.startswith(("{", "["))):
            return cls(file.name, JsonRows(file.name, lines), "json", path, before)
        names = (list(map(canonical, chain(*tiers))) for tiers in (required, (*likely, ["output"])))
        return cls(file.name, CsvRows(file.name, lines, *names), "csv", path, before)

    @classmethod
    def of_dataset(
        cls, name: str, config: str | None, split: str | None, revision: str | None
    ) -> Self:
        rows = DatasetRows(name, config, split, revision)
        return cls(rows.name, rows, "parquet", Path(name), 0)

    def present(self, tiers: Tiers) -> list[str]:
        """Chosen for the whole file, so a row with a gap never falls back on another column."""
        return next(filter(None, (list(filter(self._has, tier)) for tier in tiers)), [])

    def _has(self, key: str) -> bool:
        if canonical(key) in self._names:
            return True
        for source, row in self.checked if canonical(key.split(".")[0]) in self._names else ():
            try:
                if value_at(row, key) is not ABSENT:
                    return True
            except InputError as error:
                raise InputError(f"{source}: {error}") from None
        return False

    def no_column(self, role: str, key: str | None) -> InputError:
        source, row = self.checked[0]
        if key is None:
            problem = f"no {role} column; name it with {role}_key"
        else:
            problem = f"no column {key!r} for {role}_key{suggestion(key, row)}"
        return InputError(f"{source}: {problem}. The columns are {listed(row)}")

    def prompts(self, kind: type[Columns], **options: Any) -> Sequence[Prompt]:
        """Read the rows with `kind(**options)`."""
        columns = kind(format=self._format, folder=self._folder, **options)
        prompts = list(map(columns.prompt, self.checked))
        if not self._is_large:
            return prompts
        if columns.may_disagree(prompts[0]):  # That depends on a row's words, and not on its shape.
            for row in self.rows:
                columns.prompt(row)
        return LazyPrompts(self.rows, columns.prompt, prompts)


def _spots(rows: Rows) -> list[int]:
    every = range(len(rows))
    longest = heapq.nlargest(_SPOT_CHECKS, every, key=rows.sizes().__getitem__)
    return sorted({*first_of_each_shape(rows), *every[:: len(every) // _SPOT_CHECKS], *longest})
