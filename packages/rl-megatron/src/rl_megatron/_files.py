"""Writing so that a crash or a full disk leaves the last whole result."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError

from rl_megatron._errors import InputError, RunError

# Whatever has a name with this in it is ours to delete.
_SCRATCH = ".rl-megatron-"
# transformers takes a folder with both for a sharded checkpoint of its own.
_TENSOR_FILES = {"model": "model*.safetensors*", "checkpoint": "shard-*.safetensors"}

Kind = Literal["model", "checkpoint"]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"cannot write {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def replace_text(path: Path, text: str) -> None:
    staging = _scratch(path, "partial")
    with writing(path):
        staging.write_text(text, encoding="utf-8")
        _flush(staging)
        staging.replace(path)


def start_folder(folder: Path, kind: Kind) -> Path:
    """An empty folder to fill, and then to pass to `replace_folder`."""
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file, not a folder")
    if folder.is_mount() or Path.cwd().is_relative_to(folder):
        raise InputError(
            f"{folder}: a save swaps the whole folder, so it cannot be a mount point or hold the "
            "working directory; name a folder inside it"
        )
    for other, pattern in _TENSOR_FILES.items():
        if other != kind and any(folder.glob(pattern)):
            raise InputError(f"{folder} holds a {other}; save the {kind} in another folder")
    staging = _scratch(folder, "partial")
    with writing(folder):
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
    return staging


def replace_folder(staging: Path, folder: Path, kind: Kind) -> None:
    """Put a finished folder in place. `folder` is never seen half written or half removed.

    What it held stays, apart from the new files' namesakes and an earlier save's tensors.
    """
    folder = folder.resolve()
    with writing(folder):
        for path in staging.iterdir():
            _flush(path)
        if folder.exists():
            outdated = folder.glob(_TENSOR_FILES[kind])
            dropped = {path.name for path in (*staging.iterdir(), *outdated)}
            shutil.copytree(
                folder,
                staging,
                symlinks=True,
                ignore=lambda parent, _: dropped if Path(parent) == folder else (),
                copy_function=_link_or_copy,
                dirs_exist_ok=True,
            )
        _flush(staging)
        old = _set_aside(folder)
        staging.rename(folder)
        _flush(folder.parent)
        shutil.rmtree(old, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    with writing(folder):
        if folder.is_symlink():
            folder.unlink()
        shutil.rmtree(_set_aside(folder), ignore_errors=True)


def remove_scratch(parent: Path) -> None:
    """Clear away what killed saves left."""
    for path in parent.glob(f".*{_SCRATCH}*"):
        shutil.rmtree(path, ignore_errors=True)


def _scratch(path: Path, use: str) -> Path:
    return path.with_name(f".{path.name}{_SCRATCH}{use}")


def _set_aside(folder: Path) -> Path:
    old = _scratch(folder, "old")
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    return old


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
