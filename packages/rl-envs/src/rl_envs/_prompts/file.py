"""A file of prompts: which reader it needs, and which of its columns are used."""

import bisect
import heapq
import os
from collections.abc import Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, Literal

from rl_envs._errors import InputError, listed, suggestion
from rl_envs._files.columns import canonical
from rl_envs._files.csv_rows import CsvRows
from rl_envs._files.dataset_rows import DatasetRows
from rl_envs._files.finding import find_files
from rl_envs._files.json_rows import JsonRows
from rl_envs._files.parquet_rows import ParquetRows
from rl_envs._files.reading import UserFile, read_file
from rl_envs._files.rows import Row, Rows
from rl_envs._files.shapes import first_of_each_shape
from rl_envs._prompts.layouts import ABSENT, Columns, value_at
from rl_envs._prompts.prompt import Prompt

CHECKED_WHOLE = 100_000
_SPOT_CHECKS = 500  # Of the longest rows, and of some evenly spread, beside one of each shape.

_Tiers = Sequence[Sequence[str]]

# The first tier that a file has is used. Within a tier no name outranks another, so two that
# differ are refused.
_QUESTIONS = ("question", "problem", "query")
_PROMPT_TIERS = (("prompt", "messages", "conversations", "instruction", "input"), _QUESTIONS)
_LABEL_TIERS = (
    ("reward_model.ground_truth",),
    ("label", "answer", "ground_truth"),
    ("expected_answer", "correct_answer", "final_answer"),
    ("solution", "target", "expected"),
)
_ENCODING_ADVICE = (
    "save it as UTF-8, or name its encoding with data.encoding (read_prompts' `encoding`), such "
    'as "cp1252" for Western Windows'
)


class LazyPrompts(Sequence[Prompt]):
    """The prompts of a large file. Each is decoded and checked when it is asked for."""

    def __init__(self, rows: Rows, columns: Columns, spot_checked: list[Prompt]) -> None:
        self._rows = rows
        self._columns = columns
        self.spot_checked = spot_checked

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[one] for one in at]
        return self._columns.prompt(self._rows[at])


class JoinedPrompts(Sequence[Prompt]):
    """The prompts of several files, one after another."""

    def __init__(self, parts: Sequence[Sequence[Prompt]]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]
        self.spot_checked = [prompt for part in parts for prompt in to_check(part)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[one] for one in at]
        part = bisect.bisect_right(self._starts, at) - 1
        return self._parts[part][at - self._starts[part]]


def joined(parts: Sequence[Sequence[Prompt]]) -> Sequence[Prompt]:
    return parts[0] if len(parts) == 1 else JoinedPrompts(parts)


def to_check(prompts: Sequence[Prompt]) -> Sequence[Prompt]:
    """The prompts that a check before training looks at. Of a large file, one of each shape."""
    return prompts.spot_checked if isinstance(prompts, LazyPrompts | JoinedPrompts) else prompts


def read_prompts(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    prompt_key: str | None = None,
    label_key: str | None = None,
    encoding: str | None = None,
    whole: bool = False,
) -> Sequence[Prompt]:
    """The prompts of a JSON Lines, Parquet or CSV file, or of a glob, a folder or a list of them.

    The keys name the columns where the usual names do not; `a.b` reaches into a nested one.
    With `whole`, a conversation keeps the assistant's last turn, as supervised training needs.
    Raises `InputError` with the file, line and cause of the first fault. Past 100,000 rows, a
    row is decoded only when it is used, or to check it for all the rows of its shape.
    """
    places = [path] if isinstance(path, str | os.PathLike) else path
    if not (paths := [found for place in places for found in find_files(place)]):
        raise InputError("the list of prompt files is empty")
    parts = []
    before = 0
    for place in paths:
        file = read_file(place)
        rows, kind = _rows(file, encoding, *_tiers(prompt_key, label_key))
        keys = prompt_key, label_key
        parts.append(_prompts(file.name, rows, kind, *keys, whole, before, folder_of(place)))
        before += len(rows)
    return joined(parts)


def read_dataset(
    name: str | os.PathLike[str],
    config: str | None = None,
    *,
    split: str | None = None,
    revision: str | None = None,
    prompt_key: str | None = None,
    label_key: str | None = None,
    whole: bool = False,
) -> Sequence[Prompt]:
    """The prompts of a Hugging Face data set, on the hub or in a folder. See `read_prompts`.

    It needs the extra `datasets`. `split` may be left out only if there is just one.
    """
    rows = DatasetRows(os.fspath(name), config, split, revision)
    return _prompts(rows.name, rows, "parquet", prompt_key, label_key, whole, 0, folder_of(name))


def folder_of(place: str | os.PathLike[str]) -> Path:
    """Where the relative paths of a file's or a data set's images start."""
    path = Path(place).expanduser().absolute()
    return path if os.path.isdir(path) else path.parent


def _tiers(prompt_key: str | None, label_key: str | None) -> tuple[_Tiers, _Tiers]:
    return (
        _PROMPT_TIERS if prompt_key is None else ((prompt_key,),),
        _LABEL_TIERS if label_key is None else ((label_key,),),
    )


def _prompts(
    name: str,
    rows: Rows,
    kind: Literal["json", "csv", "parquet"],
    prompt_key: str | None,
    label_key: str | None,
    whole: bool,
    before: int,
    folder: Path,
) -> Sequence[Prompt]:
    """`before` counts the rows of earlier files, since many small ones make a large set."""
    prompt_tiers, label_tiers = _tiers(prompt_key, label_key)
    is_large = len(rows) > max(CHECKED_WHOLE - before, min(CHECKED_WHOLE, 2 * _SPOT_CHECKS))
    seen = [rows[index] for index in _spots(rows)] if is_large else list(rows)
    if not seen:
        raise InputError(f"{name}: there are no prompts in the file")

    prompt_keys = _present(seen, prompt_tiers)
    is_alpaca = prompt_key is None and "instruction" in prompt_keys
    columns = Columns(
        prompt_keys,
        _present(seen, (*label_tiers, ("output",)) if is_alpaca and not label_key else label_tiers),
        question_keys=[] if prompt_key else _present(seen, [_QUESTIONS]),
        is_alpaca=is_alpaca,
        format=kind,
        whole=whole,
        folder=folder,
    )
    if not columns.prompt_keys:
        raise _no_column(seen[0], "prompt", prompt_key)
    if not columns.label_keys and label_key is not None:
        raise _no_column(seen[0], "label", label_key)
    prompts = [columns.prompt(row) for row in seen]
    if not is_large:
        return prompts
    if columns.may_disagree(prompts[0]):  # That depends on a row's words, and not on its shape.
        for row in rows:
            columns.prompt(row)
    return LazyPrompts(rows, columns, prompts)


def _rows(
    file: UserFile, encoding: str | None, prompt_tiers: _Tiers, label_tiers: _Tiers
) -> tuple[Rows, Literal["json", "csv", "parquet"]]:
    if file.format == "parquet":
        return ParquetRows(file, as_typed=True), "parquet"
    if file.format != "text":
        raise InputError(f"{file.name}: prompts must be in JSON Lines, Parquet or CSV")
    suffix = os.path.splitext(file.name.lower().removesuffix(".gz"))[1]
    is_json = suffix in (".jsonl", ".json", ".ndjson")
    is_csv = suffix in (".csv", ".tsv")
    lines = file.lines(encoding, advice=_ENCODING_ADVICE)
    first = next(filter(None, map(str.strip, lines)), "")
    if is_json or not first or (not is_csv and first.startswith(("{", "["))):
        return JsonRows(file.name, lines), "json"
    prompt_columns = [canonical(key) for key in chain(*prompt_tiers)]
    label_columns = [canonical(key) for key in chain(*label_tiers, ["output"])]
    return CsvRows(file.name, lines, prompt_columns, label_columns), "csv"


def _spots(rows: Rows) -> list[int]:
    every = range(len(rows))
    longest = heapq.nlargest(_SPOT_CHECKS, every, key=rows.sizes().__getitem__)
    return sorted({*first_of_each_shape(rows), *every[:: len(every) // _SPOT_CHECKS], *longest})


def _present(rows: Sequence[Row], tiers: _Tiers) -> list[str]:
    """Chosen for the whole file, so that a row with a gap never falls back on another column."""
    columns = {canonical(name) for name in {name for _, row in rows for name in row}}

    def has(key: str) -> bool:
        if canonical(key) in columns:
            return True
        if canonical(key.split(".")[0]) in columns:
            for source, row in rows:
                try:
                    if value_at(row, key) is not ABSENT:
                        return True
                except InputError as error:
                    raise InputError(f"{source}: {error}") from None
        return False

    return next(filter(None, (list(filter(has, tier)) for tier in tiers)), [])


def _no_column(first: Row, role: str, key: str | None) -> InputError:
    source, row = first
    if key is None:
        problem = f"no {role} column; name it with {role}_key"
    else:
        problem = f"no column {key!r} for {role}_key{suggestion(key, row)}"
    return InputError(f"{source}: {problem}. The columns are {listed(row)}")
