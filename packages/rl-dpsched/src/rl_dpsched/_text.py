"""A user's file as text."""

import json
import re
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 4 * 2**30
_BLOCK = 2**24
COMMENT = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)


def read_config(path: Path) -> Any:
    """A Hugging Face `config.json`, or the one in a model's folder."""
    path = path / "config.json" if path.is_dir() else path
    try:
        return json.loads(COMMENT.sub("", read_text(path)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def read_text(path: Path) -> str:
    data = bytearray()
    with path.open("rb") as file:
        # A pipe has no size, so what was read counts too.
        while block := file.read(_BLOCK):
            data += block
            if max(len(data), path.stat().st_size) > MAX_FILE_BYTES:
                raise ValueError(f"{path} is over the limit of 4 GiB; save its lengths alone")
    # UTF-8, unless the first bytes announce UTF-16 or UTF-32. Lengths and field names are ASCII, so
    # no code page need be guessed: other bytes become escapes, and ids that differ still do.
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if "\0" in text[:4096]:
        raise ValueError(
            f"{path} is not UTF-8 text; save its lengths one a line, or as CSV or JSON Lines"
        )
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", ""))
