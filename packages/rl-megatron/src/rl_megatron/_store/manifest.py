"""A checkpoint's `manifest.json`. It needs no torch, so it is checked before ranks start."""

import json
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from rl_megatron._errors import InputError
from rl_megatron._files.ledger import is_checkpoint
from rl_megatron._store.retention import Retention

CHECKPOINT_VERSION = 4
_READABLE = (1, 2, 3, CHECKPOINT_VERSION)
MANIFEST = "manifest.json"
SETTINGS = "resolved.toml"
PENDING_LOG = "unlogged.json"
NOT_GIVEN = "not given"  # in `Dependencies.code`, of a function that a call did not pass


class Fingerprint(BaseModel):
    path: str
    checksum: int


class Dependencies(BaseModel):
    """What a run reads beside its settings."""

    model_config = ConfigDict(protected_namespaces=())

    model_settings: dict[str, str]  # each entry of its config.json
    inputs: dict[str, Fingerprint]  # by what a message calls them
    code: dict[str, str] = {}  # libraries' versions, and the functions passed from Python


class Manifest(BaseModel):
    """All of a checkpoint but its tensors, its episodes and its settings."""

    version: int = CHECKPOINT_VERSION
    step: int
    prompts_drawn: int = 0  # by the steps that `train` has made, over all epochs
    optimizer_steps: dict[str, int]  # for "policy", and perhaps "critic"
    shapes: dict[str, tuple[int, ...]]  # of the policy's tensors
    files: dict[str, int]  # sizes in bytes
    checksums: dict[str, int] = {}  # the files' CRC-32s, from version 2 on
    # From version 3 on:
    depends_on: Dependencies | None = None
    skipped_in_a_row: int = 0
    keeping: Retention = Retention()
    checksum: int | None = None  # of this file's other entries
    # From version 4 on:
    algorithm_state: dict[str, Any] = {}
    arithmetic: int = 1  # the `ARITHMETIC_VERSION` of the release that saved it
    step_digest: int = 0  # the last that an exact run had logged


def saved_steps(parent: Path) -> dict[int, Path]:
    """The whole checkpoints in a run's `checkpoints` folder, oldest first."""
    numbers = (path.name.removeprefix("step-") for path in parent.glob("step-*"))
    steps = sorted(int(number) for number in numbers if number.isdecimal())
    paths = {step: parent / f"step-{step:06d}" for step in steps}
    return {step: path for step, path in paths.items() if is_checkpoint(path)}


def settings_file(checkpoint: Path) -> Path:
    """The settings that it was saved with. Before version 4, only its run had them."""
    own = checkpoint / SETTINGS
    return own if own.exists() else checkpoint.resolve().parent.parent / SETTINGS


def damaged(folder: Path, name: str, cause: str) -> InputError:
    """The refusal of a checkpoint for one of its files, with the way to use an older one."""
    message = f"{folder / name}: the checkpoint is damaged: {cause}"
    saved = list(saved_steps(folder.parent).values())
    if folder in saved[1:]:
        older = saved[saved.index(folder) - 1]
        message += (
            f"\nAn older one is kept, {older}. To go on from it, move {folder.name} out of that "
            f"folder and --resume again, or give --resume {older} with another --out"
        )
    return InputError(message)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    entries = manifest.model_dump(mode="json")
    (folder / MANIFEST).write_text(json.dumps(entries | {"checksum": _checksum(entries)}))


def _checksum(entries: dict[str, Any]) -> int:
    """Of all but the files' sizes and checksums, which are checked against the files."""
    facts = {key: entries[key] for key in entries.keys() - {"checksum", "checksums", "files"}}
    return zlib.crc32(json.dumps(facts, sort_keys=True).encode())


def read_manifest(folder: Path, shapes: dict[str, tuple[int, ...]], has_critic: bool) -> Manifest:
    """The manifest of a whole checkpoint that fits this model and algorithm."""
    try:
        raw = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        if folder in saved_steps(folder.parent).values():
            raise damaged(folder, MANIFEST, str(error)) from None
        raise InputError(f"{folder}: not a checkpoint: {error}") from None
    version = raw.get("version") if isinstance(raw, dict) else None
    if version not in _READABLE:
        raise InputError(
            f"{folder}: checkpoint version {version}; this release reads up to {CHECKPOINT_VERSION}"
        )
    try:
        manifest = Manifest.model_validate(raw)
    except ValidationError as error:
        entry = error.errors()[0]["loc"][0]
        raise damaged(
            folder, MANIFEST, f"checkpoint version {version} needs a valid {entry}"
        ) from None
    if version >= 3 and manifest.checksum != _checksum(raw):
        raise damaged(folder, MANIFEST, "its checksum differs")
    for name, size in manifest.files.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise damaged(folder, name, f"the file is missing or cut short; it had {size:,} bytes")
    for name in sorted(shapes.keys() | manifest.shapes.keys()):
        if shapes.get(name) != manifest.shapes.get(name):
            raise InputError(
                f"{folder}: saved from another model: {name} is {manifest.shapes.get(name)} there "
                f"and {shapes.get(name)} in --model"
            )
    if has_critic != ("critic" in manifest.optimizer_steps):
        cause = "has no critic, and needs one" if has_critic else "has a critic, which is unused"
        raise InputError(
            f"{folder}: the checkpoint {cause} with this --algorithm. Resume with the run's "
            "algorithm, or start a new run with its hf folder as --model"
        )
    return manifest
