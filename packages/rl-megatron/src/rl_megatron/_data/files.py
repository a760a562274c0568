"""Open a user's file, tell its format from its first bytes, and give its lines."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

from rl_megatron._errors import InputError

MAX_ROW_SIZE = 64 * 2**20

Format = Literal["text", "parquet", "torch"]

# UTF-32's marks come first, since its little-endian one starts with UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class UserFile:
    name: str
    format: Format
    stream: io.BufferedReader | gzip.GzipFile

    def lines(self) -> Iterator[str]:
        """Every line, ending in a plain newline. Bytes that are not UTF-8 come as surrogates."""
        head = self.stream.peek(4)
        encoding = next((e for mark, e in _ENCODINGS.items() if head.startswith(mark)), "utf-8")
        text = io.TextIOWrapper(self.stream, encoding=encoding, errors="surrogateescape")
        number = 0
        try:
            while line := text.readline(MAX_ROW_SIZE + 1):
                number += 1
                if len(line.removesuffix("\n")) > MAX_ROW_SIZE:
                    raise row_too_large(f"{self.name}:{number}")
                if "\0" in line:
                    raise InputError(
                        f"{self.name}:{number}: the line holds NUL bytes, so the file is damaged "
                        "or is not UTF-8 text"
                    )
                # Files that were joined end to end have a byte-order mark at each joint.
                yield line.lstrip("\ufeff")
        except UnicodeDecodeError as error:
            raise InputError(f"{self.name}: not valid {encoding} text ({error.reason})") from None
        finally:
            if not self.stream.closed:
                text.detach()


@contextmanager
def open_file(path: str | os.PathLike[str]) -> Iterator[UserFile]:
    """Open the file once, so that a pipe works too. Failures to read become `InputError`."""
    name = os.fspath(path)
    try:
        with ExitStack() as stack:
            stream: io.BufferedReader | gzip.GzipFile = stack.enter_context(open(name, "rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
            yield UserFile(name, _format(name, stream.peek(64)), stream)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{name}: cannot read the file: {cause}") from None


def _format(name: str, head: bytes) -> Format:
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{name}: this is a Git LFS pointer; fetch the data with `git lfs pull`")
    if name.lower().endswith((".xlsx", ".xlsm", ".xls", ".ods", ".numbers")):
        raise InputError(f"{name}: a workbook cannot be read; save the sheet as CSV (UTF-8)")
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"PK\x03\x04", b"\x80")):
        return "torch"
    return "text"


def row_too_large(source: str) -> InputError:
    return InputError(f"{source}: the row is larger than the limit of {MAX_ROW_SIZE // 2**20} MiB")


def is_unicode(text: str) -> bool:
    """Whether the text is free of surrogates: undecoded bytes, or halves of a character."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
