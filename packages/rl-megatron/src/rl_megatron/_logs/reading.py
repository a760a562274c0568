"""Read a run's logs back, a line at a time: they may be larger than memory, and still growing."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_envs.support import escaped
from rl_megatron._data.sample import is_finite
from rl_megatron._errors import InputError, shown

Row = dict[str, Any]


def logged_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row that has a `step`, after its offset in the file. A missing file has none.

    Other lines of JSON are the user's. A live or killed run may leave half a line at the end.
    """
    name = escaped(str(path))
    offset = rows = others = 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                except (RecursionError, ValueError) as error:
                    if not (line.isspace() or _is_half_written(line, error)):
                        raise InputError(
                            f"{name}:{number}: expected one JSON object a line, in UTF-8: {error}"
                        ) from None
                else:
                    if isinstance(row, dict) and "step" in row:
                        # The first test is only there for speed.
                        if type(step := row["step"]) is not int and not is_finite(step):
                            raise InputError(
                                f"{name}:{number}: step must be a number, not {shown(step)}"
                            )
                        rows += 1
                        yield offset, row
                    else:
                        others += 1
                offset += len(line)
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"{name}: cannot read the file: {error.strerror}") from None
    if others and not rows:
        raise InputError(f"{name}: no line is a JSON object with a `step`")


def _is_half_written(line: bytes, error: Exception) -> bool:
    is_more_than_a_row = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"
    return line.startswith(b"{") and not line.endswith(b"\n") and not is_more_than_a_row
