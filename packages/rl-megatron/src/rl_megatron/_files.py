"""Writing so that a crash or a full disk leaves the last whole result."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from rl_megatron._errors import RunError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"cannot write {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def replace_text(path: Path, text: str) -> None:
    staging = path.with_name(path.name + ".partial")
    with writing(path):
        staging.write_text(text, encoding="utf-8")
        _flush(staging)
        staging.replace(path)


def replace_folder(staging: Path, folder: Path) -> None:
    """Put a finished folder in place. `folder` is never seen half written or half removed."""
    with writing(folder):
        for path in (*staging.iterdir(), staging):
            _flush(path)
        old = _set_aside(folder)
        staging.rename(folder)
        _flush(folder.parent)
        shutil.rmtree(old, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    with writing(folder):
        shutil.rmtree(_set_aside(folder), ignore_errors=True)


def _set_aside(folder: Path) -> Path:
    old = folder.with_name(folder.name + ".old")
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    return old


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
