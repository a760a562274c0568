"""The rows of `samples.jsonl` and `eval_samples.jsonl`: one for each episode."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from rl_envs import Prompt
from rl_envs.support import lookup

Row = dict[str, Any]

# How many of the step's samples are a row's. It is never logged: see `with_advantages`.
SAMPLE_COUNT = "_samples"


def origin(prompt: Prompt) -> Row:
    """The prompt's file and line (in Parquet, its row's number), and any `data_source`."""
    row: Row = {"file": prompt.file, "line": prompt.line}
    source = lookup(prompt.extra, "data_source")
    if source is not None and str(source).strip():
        row["data_source"] = str(source)
    return row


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
