"""A run's logs, as files that a resume cuts back to its checkpoint."""

import json
import re
from pathlib import Path

TAGS = "digests.jsonl"
LOGS = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", TAGS)

_STEP = re.compile(rb'\{"step": (\d+),')


def cut_after(log: Path, step: int) -> None:
    """Drop the rows of later steps, and any half of a row that a kill has left at the end."""
    with log.open("r+b") as file:
        end = None
        notes = []  # the user's own lines, among the rows that go
        offset = 0
        for line in file:
            logged = _step_of(line)
            is_half = line.startswith(b"{") and not line.endswith(b"\n") and not _parsed(line)
            if end is None and (is_half or (logged or 0) > step):
                end = offset
            elif end is not None and logged is None and not is_half:
                notes.append(line)
            offset += len(line)
        size = offset if end is None else end
        file.truncate(size)
        file.seek(size)
        file.writelines(notes)
        # An editor may have saved it without the last line's end.
        if size := file.tell():
            file.seek(size - 1)
            file.write(b"" if file.read(1) == b"\n" else b"\n")


def _step_of(line: bytes) -> float | None:
    """The pattern is for speed. A tool such as jq may have written the rows in another form."""
    if found := _STEP.match(line):
        return int(found[1])
    step = _parsed(line).get("step")
    return step if isinstance(step, int | float) else None


def _parsed(line: bytes) -> dict[str, object]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}
