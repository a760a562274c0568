"""A user's file as text."""

import json
import math
import re
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

MAX_FILE_BYTES = 4 * 2**30
_BLOCK = 2**24
# In order of preference. Lengths and field names are ASCII, so any legacy code page will do.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "latin_1"]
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
    valid = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    text = str(min(valid, key=lambda match: _ENCODINGS.index(match.encoding)))
    if "\0" in text[:4096]:
        raise ValueError(
            f"{path} is not UTF-8 text; save its lengths one a line, or as CSV or JSON Lines"
        )
    text = re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    return re.sub(r"(?s)\A(\s*)```\w*(\n.*)\n```\s*\Z", r"\1\2", text)
