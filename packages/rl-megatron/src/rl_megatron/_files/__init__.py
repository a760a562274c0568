"""Writing so that a crash or a full disk leaves the last whole result.

The libraries for atomic writes handle one file. None swaps a folder, which a model's files need.
"""

import ctypes
import os
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from rl_megatron._errors import InputError, RunError

# Whatever has a name with this in it is ours to delete.
_SCRATCH = ".rl-megatron-"
# From Linux's headers.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a message that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"cannot write {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def replace_text(path: Path, text: str | Iterable[str]) -> None:
    """Write a file that readers find either whole or as it was."""
    staging = scratch(path, "partial")
    with writing(path):
        try:
            with staging.open("w", encoding="utf-8") as file:
                file.writelines([text] if isinstance(text, str) else text)
            flush(staging)
            staging.replace(path)
        finally:
            staging.unlink(missing_ok=True)


def checksum(path: Path) -> int:
    """The file's CRC-32."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc


def start_folder(folder: Path) -> Path:
    """An empty folder to fill, and then to pass to `replace_folder`."""
    folder = folder.resolve()
    staging = scratch(folder, "partial")
    with writing(folder):
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
    return staging


def check_swappable(folder: Path) -> None:
    if folder.resolve().is_mount() or Path.cwd().is_relative_to(folder.resolve()):
        raise InputError(
            f"{folder}: a save swaps the whole folder, so it cannot be a mount point or hold the "
            "working directory; name a folder inside it"
        )


def replace_folder(staging: Path, folder: Path, dropped: Collection[Path]) -> None:
    """Put a finished folder in place. `folder` is never missing, half written or half removed.

    All that it held is carried over, apart from the `dropped` paths, which count from it.
    """
    folder = folder.resolve()

    def left_behind(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(folder) in dropped]

    with writing(folder):
        for path in staging.iterdir():
            flush(path)
        if folder.exists():
            shutil.copytree(
                folder,
                staging,
                symlinks=True,
                ignore=left_behind,
                copy_function=_link_or_copy,
                dirs_exist_ok=True,
            )
        flush(staging)
        old = staging
        if not _exchange(staging, folder):
            old = _set_aside(folder, "replaced")  # for `put_back`, after a kill
            staging.rename(folder)
        flush(folder.parent)
        shutil.rmtree(old, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    with writing(folder):
        if folder.is_symlink():
            folder.unlink()
        shutil.rmtree(_set_aside(folder, "old"), ignore_errors=True)


def remove_scratch(parent: Path) -> None:
    """Clear away what killed saves left."""
    put_back(parent)
    for path in parent.glob(f".*{_SCRATCH}*"):
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def being_replaced(parent: Path) -> list[Path]:
    return list(parent.glob(f".*{_SCRATCH}replaced"))


def put_back(parent: Path) -> None:
    """Restore a folder that was set aside, if a kill came before the new one took its place."""
    for path in being_replaced(parent):
        if not (folder := parent / path.name[1:].rpartition(_SCRATCH)[0]).exists():
            path.rename(folder)


def scratch(path: Path, use: str) -> Path:
    """A hidden name beside `path`, so on the same file system, where a rename is atomic."""
    return path.with_name(f".{path.name}{_SCRATCH}{use}")


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, if both exist and the file system can. NFS cannot."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE
    return swap is not None and swap(*arguments) == 0


def _set_aside(folder: Path, use: str) -> Path:
    old = scratch(folder, use)
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    return old


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
