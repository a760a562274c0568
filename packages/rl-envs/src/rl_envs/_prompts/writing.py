"""Prompts back into a file, as the rows that they came from."""

import csv
import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from rl_envs._errors import InputError, escaped
from rl_envs._files.columns import canonical
from rl_envs._prompts.prompt import Prompt


def with_column(
    name: str,
    prompts: Sequence[Prompt],
    column: str,
    values: Sequence[Any],
    encoding: str | None = None,
) -> bytes:
    """The content of a file called `name`: the prompts' rows, each with its value in `column`."""
    rows = [
        {key: cell for key, cell in prompt.row.items() if canonical(key) != column}
        | {column: value}
        for prompt, value in zip(prompts, values, strict=True)
    ]
    write = _WRITERS.get(os.path.splitext(name)[1].lower())
    if write is None:
        raise InputError(f"{escaped(name)}: the name must end in {', '.join(_WRITERS)}")
    try:
        return write(rows, encoding)
    except (
        TypeError,
        ValueError,
        LookupError,
        OverflowError,
        NotImplementedError,
    ) as error:  # Arrow's too
        raise InputError(f"{escaped(name)}: the format cannot hold these rows: {error}") from None


def _json_lines(rows: Sequence[Mapping[str, Any]], encoding: str | None) -> bytes:
    # A code page lacks most characters. UTF-8 lacks only lone surrogates, which Python escapes as
    # JSON does.
    text = "".join(json.dumps(row, ensure_ascii=bool(encoding)) + "\n" for row in rows)
    return text.encode(encoding or "utf-8", "backslashreplace")


def _parquet(rows: Sequence[Mapping[str, Any]], encoding: str | None) -> bytes:
    import pyarrow
    import pyarrow.parquet

    table = pyarrow.table({name: [row.get(name) for row in rows] for name in _columns(rows)})
    pyarrow.parquet.write_table(table, data := io.BytesIO())
    return data.getvalue()


def _csv(rows: Sequence[Mapping[str, Any]], encoding: str | None) -> bytes:
    if any(isinstance(cell, list | dict | bytes) for row in rows for cell in row.values()):
        raise ValueError("a column holds lists, tables or bytes")
    writer = csv.DictWriter(text := io.StringIO(), _columns(rows))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode(encoding or "utf-8")


def _columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


_WRITERS = {".jsonl": _json_lines, ".parquet": _parquet, ".csv": _csv}
