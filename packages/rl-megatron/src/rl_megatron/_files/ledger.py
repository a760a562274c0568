"""Which files in a folder are ours. Nothing else there is ever deleted or overwritten.

A hidden ledger in the folder lists them, each with a fingerprint, so a file that the user has
edited is no longer ours. A checkpoint needs no ledger, as its manifest and shards identify it.
"""

import itertools
import logging
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from rl_megatron._errors import InputError
from rl_megatron._files import remove_folder, replace_folder, replace_text, writing

LEDGER = ".written.json"
SHARDS = "shard-*-model-*-of-*.safetensors"

Kind = Literal["model", "adapter", "checkpoint", "evaluation", "run"]
# A file's name and fingerprint. For what keeps growing, such as a log, a glob pattern and None.
Entries = dict[str, int | None]

_FORMAT = TypeAdapter(dict[str, Entries])
_CHECKPOINT_FILES = (
    "manifest.json",
    "resolved.toml",
    "episodes.json",
    "unlogged.json",
    "progress.json",
    "unfinished.json",
    "unfinished-?????.jsonl",
)
# The files that a reader goes by. Someone else's would be loaded in place of ours.
_MAIN_FILES = {
    "model": ("model.safetensors", "model.safetensors.index.json"),
    "adapter": ("adapter_model.safetensors",),
    "checkpoint": ("manifest.json",),
    "evaluation": ("eval.json", "eval_samples.jsonl"),
}
_BLOCK_BYTES, _MAX_BLOCKS = 1 << 16, 1024

_log = logging.getLogger(__name__)


def fingerprint(path: Path) -> int:
    """A CRC-32 of the whole file, or of 1,024 evenly spread blocks if it is over 64 MiB."""
    size = path.stat().st_size
    crc = zlib.crc32(b"%d" % size)
    with path.open("rb") as file:
        for start in range(0, size, max(_BLOCK_BYTES, size // _MAX_BLOCKS)):
            file.seek(start)
            crc = zlib.crc32(file.read(_BLOCK_BYTES), crc)
    return crc


def read_ledger(folder: Path) -> dict[str, Entries]:
    """The entries of each kind. An unreadable ledger shows nothing to be ours."""
    try:
        return _FORMAT.validate_json((folder / LEDGER).read_bytes())
    except (OSError, ValueError):
        return {}


def write_ledger(folder: Path, ledger: Mapping[str, Entries]) -> None:
    replace_text(folder / LEDGER, _FORMAT.dump_json(dict(ledger), indent=1).decode())


def claim(folder: Path, kind: Kind, entries: Entries) -> None:
    """Add files to the folder's ledger."""
    ledger = read_ledger(folder)
    write_ledger(folder, ledger | {kind: ledger.get(kind, {}) | entries})


def is_checkpoint(folder: Path) -> bool:
    """Whether we wrote one here. It may be damaged, so either part is evidence enough."""
    with suppress(OSError):
        return any(folder.glob(SHARDS)) or b'"shapes"' in (folder / "manifest.json").read_bytes()
    return False


def written(folder: Path, kind: Kind) -> set[Path]:
    """The files that we wrote there as this kind of result, and that nobody has changed."""
    entries = read_ledger(folder).get(kind, {})
    if kind == "checkpoint" and is_checkpoint(folder):
        entries = dict.fromkeys((*_CHECKPOINT_FILES, SHARDS, "tokens-?????.npz"))
    found: set[Path] = set()
    for name, expected in entries.items():
        if name.startswith("/") or ".." in Path(name).parts or not Path(name).parts:
            continue  # a ledger may come with a downloaded model
        if expected is None:
            found.update(folder.glob(name) if kind in ("run", "checkpoint") else ())
        elif (folder / name).is_file() and fingerprint(folder / name) == expected:
            found.add(folder / name)
    return found


def in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} is in the way, and nothing shows that rl-megatron wrote it for this purpose. "
        "Move it, or choose another folder"
    )


def check_room(folder: Path, kind: Kind) -> None:
    """Refuse a folder that holds someone else's model, adapter, checkpoint or evaluation."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file, not a folder")
    # transformers takes a folder with both for a sharded checkpoint of its own.
    if kind == "checkpoint" and any((folder / name).exists() for name in _MAIN_FILES["model"]):
        raise InputError(f"{folder} holds a model; save the checkpoint in another folder")
    if kind in ("model", "adapter") and is_checkpoint(folder):
        raise InputError(f"{folder} holds a checkpoint; save the {kind} in another folder")
    ours = written(folder, kind)
    for path in (folder / name for name in _MAIN_FILES[kind]):
        if os.path.lexists(path) and path not in ours:
            raise in_the_way(path)


def move_aside(path: Path) -> None:
    """Rename a file of the user's whose name we need, when it is too late to refuse."""
    names = (path.with_name(f"{path.name}.kept{count or ''}") for count in itertools.count())
    free = next(name for name in names if not os.path.lexists(name))
    path.rename(free)
    _log.warning("%s is not as rl-megatron wrote it, and is kept as %s", path, free.name)


def publish(staging: Path, folder: Path, kind: Kind) -> None:
    """Swap in the files of `staging` for our last ones of this kind. All others stay."""
    ledger = read_ledger(folder)
    past = ledger.get(kind, {})
    with writing(folder):
        ours = written(folder, kind)
        files = (path for path in sorted(staging.rglob("*")) if path.is_file())
        new: Entries = {
            str(path.relative_to(staging)): None if kind == "checkpoint" else fingerprint(path)
            for path in files
        }
        for name in {*new, *_MAIN_FILES[kind]}:
            theirs = folder / name
            if theirs in ours or not os.path.lexists(theirs):
                continue
            if name in _MAIN_FILES[kind] or name.endswith(".safetensors"):
                move_aside(theirs)
            elif new[name] is not None and past.get(name) == new[name]:
                (staging / name).unlink()  # they have edited ours, and we have nothing newer
            elif name.startswith(("README", "LICENSE")) or _has(theirs, new[name]):
                (staging / name).unlink()
                del new[name]
            else:
                move_aside(theirs)
        if kind != "checkpoint":
            write_ledger(staging, ledger | {kind: new})
            ours.add(folder / LEDGER)
    replace_folder(staging, folder, {path.relative_to(folder) for path in ours})


def remove_written(folder: Path, kind: Kind) -> None:
    """Delete our files of this kind, and the folder too if it holds nothing else."""
    with writing(folder):
        if not (ours := written(folder, kind)):
            return
        others = set(folder.rglob("*")) - ours - {folder / LEDGER, *(x.parent for x in ours)}
        if folder.is_symlink() or not others:
            remove_folder(folder)
            return
        for path in sorted(ours):
            path.unlink()
        if ledger := read_ledger(folder):
            write_ledger(folder, ledger | {kind: {}})


def _has(path: Path, expected: int | None) -> bool:
    return path.is_file() and fingerprint(path) == expected
