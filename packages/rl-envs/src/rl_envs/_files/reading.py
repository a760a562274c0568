"""Read a user's file, tell its format from its first bytes, and give its lines."""

import gzip
import io
import json
import os
import zlib
from dataclasses import dataclass, field
from typing import Literal

from rl_envs._errors import InputError, escaped, shown

MAX_ROW_SIZE = 64 * 2**20
MAX_FILE_SIZE = 8 * 2**30
# Real text packs to a tenth or so. Past both of these, gzip is refused before it fills memory.
MAX_PACKING = 100
PACKING_FREE_SIZE = 2**30

_BLOCK = 2**24


@dataclass(frozen=True)
class UserFile:
    """A file's bytes, unpacked if they were gzip. `torch` is any zip archive or pickle."""

    name: str
    format: Literal["text", "parquet", "torch"]
    data: bytes = field(repr=False)

    def lines(self, encoding: str | None = None, *, advice: str = "save it as UTF-8") -> list[str]:
        """Every line, without its ending. `advice` is for a file in another encoding."""
        text = self._text(encoding, advice)
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if (at := text.find("\0")) >= 0:
            number = text.count("\n", 0, at) + 1
            raise InputError(
                f"{self.name}:{number}: the line holds NUL bytes, so the file is damaged or is "
                "not UTF-8 text"
            )
        lines = text.split("\n")
        if "\ufeff" in text:  # Files that were joined end to end have a mark at each joint.
            lines = [line.lstrip("\ufeff") for line in lines]
        if max(map(len, lines)) > MAX_ROW_SIZE:
            number = next(n for n, line in enumerate(lines, 1) if len(line) > MAX_ROW_SIZE)
            raise row_too_large(f"{self.name}:{number}")
        return lines

    def _text(self, encoding: str | None, advice: str) -> str:
        try:
            # UTF-8, unless the first bytes announce UTF-16 or UTF-32. No code page is guessed,
            # since the same bytes are valid text in many.
            return self.data.decode(encoding or json.detect_encoding(self.data))
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding or error.encoding, "replace")
            number = 1 + before.count("\n") + before.count("\r") - before.count("\r\n")
            raise InputError(
                f"{self.name}:{number}: the line is not {encoding or error.encoding.upper()}, or "
                f"the file is damaged; {advice}"
            ) from None
        except (LookupError, ValueError):
            raise InputError(
                f"{self.name}: there is no text encoding {shown(encoding)}; use one of Python's "
                "names, such as 'cp1250'"
            ) from None


def read_file(path: str | os.PathLike[str]) -> UserFile:
    """Read the file once, so that a pipe works too. Failures to read become `InputError`."""
    name = escaped(os.fspath(path))
    try:
        with open(path, "rb") as stream:
            if os.fstat(stream.fileno()).st_size > MAX_FILE_SIZE:
                raise file_too_large(name)
            data = _up_to(MAX_FILE_SIZE, stream, file_too_large(name))
        if data.startswith(b"\x1f\x8b"):
            limit = min(MAX_FILE_SIZE, max(PACKING_FREE_SIZE, MAX_PACKING * len(data)))
            refusal = InputError(
                f"{name}: it unpacks to more than {limit / 2**30:.3g} GiB, the limit for a gzip "
                "file of this size"
            )
            data = _up_to(limit, gzip.GzipFile(fileobj=io.BytesIO(data)), refusal)
    except (OSError, EOFError, zlib.error, MemoryError) as error:
        cause = getattr(error, "strerror", None) or str(error) or "it does not fit in memory"
        raise InputError(f"{name}: cannot read the file: {cause}") from None
    return UserFile(name, _format(name, data), data)


def _up_to(limit: int, stream: io.BufferedIOBase, refusal: InputError) -> bytes:
    data = io.BytesIO()
    while block := stream.read(_BLOCK):
        if data.tell() + len(block) > limit:
            raise refusal
        data.write(block)
    return data.getvalue()


def _format(name: str, data: bytes) -> Literal["text", "parquet", "torch"]:
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{name}: this is a Git LFS pointer; fetch the data with `git lfs pull`")
    if name.lower().endswith((".xlsx", ".xlsm", ".xls", ".ods", ".numbers")):
        raise InputError(f"{name}: a workbook cannot be read; save the sheet as CSV (UTF-8)")
    if data.startswith(b"PAR1"):
        return "parquet"
    return "torch" if data.startswith((b"PK\x03\x04", b"\x80")) else "text"


def row_too_large(source: str) -> InputError:
    return InputError(f"{source}: the row is larger than the limit of {MAX_ROW_SIZE // 2**20} MiB")


def file_too_large(name: str) -> InputError:
    return InputError(f"{name}: the file holds more than the limit of {MAX_FILE_SIZE // 2**30} GiB")
