"""What a prompt's row passes on: to its samples, and to its episodes' rows in the logs."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from rl_envs import Prompt
from rl_envs.support import escaped, lookup
from rl_megatron._data.sample import is_finite
from rl_megatron._errors import InputError, listed

Row = dict[str, Any]
T = TypeVar("T")

# How many of the step's samples are a row's. It is never logged: see `with_advantages`.
SAMPLE_COUNT = "_samples"


def origin(source: str, prompt: Prompt) -> Row:
    """The prompt's source, file and line (in Parquet, its row's number), and any `data_source`."""
    row: Row = {"source": source} if source else {}
    row |= {"file": prompt.file, "line": prompt.line}
    column = lookup(prompt.extra, "data_source")
    if column is not None and str(column).strip():
        row["data_source"] = str(column)
    return row


def split_by_source(items: Iterable[tuple[str, Prompt, T]]) -> dict[str, list[T]]:
    """The items of each source, and of each `data_source` in it, under their names in metrics."""
    parts: dict[str, list[T]] = {}
    for source, prompt, item in items:
        names = [source] if source else []
        if column := origin(source, prompt).get("data_source"):
            names.append("/".join([*names, escaped(column)]))
        for name in names:
            parts.setdefault(name, []).append(item)
    return dict(sorted(parts.items()))


def extra_of(prompt: Prompt, columns: Sequence[str]) -> dict[str, Any] | None:
    """A sample's `extra`: the numbers of its prompt's row, and the columns that are asked for."""
    extra = {name: value for name, value in prompt.extra.items() if _is_number(value)}
    special = {"prompt": prompt.content, "label": prompt.label}
    for name in columns:
        extra[name] = special[name] if name in special else lookup(prompt.extra, name)
        if extra[name] is None:
            raise InputError(
                f"{prompt.source}: the algorithm needs the column {name!r}, and this row has none "
                f"(its other columns: {listed(prompt.extra)})"
            )
    # As a checkpoint would give it back.
    return json.loads(json.dumps(extra, default=str)) or None


def _is_number(value: Any) -> bool:
    """Text may be one too, since that is all that a CSV file holds."""
    try:
        return is_finite(float(value))
    except (TypeError, ValueError, OverflowError):
        return False


def with_advantages(rows: Sequence[Row], totals: Sequence[tuple[float, int]] | None) -> list[Row]:
    """The rows, each with the mean advantage of its episode's trained tokens.

    `totals` has each sample's summed advantages and its number of trained tokens.
    """
    remaining = iter(totals or ())
    finished = [dict(row) for row in rows]
    for row in finished:
        if SAMPLE_COUNT in row:
            own = list(itertools.islice(remaining, row.pop(SAMPLE_COUNT)))
            tokens = sum(count for _, count in own)
            row["advantage"] = math.fsum(total for total, _ in own) / tokens if tokens else None
    return finished
