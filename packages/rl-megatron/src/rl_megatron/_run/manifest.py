"""A checkpoint's `manifest.json`. It needs no torch, so it is checked before ranks start."""

import json
import zlib
from pathlib import Path

from pydantic import BaseModel, ValidationError

from rl_megatron._errors import InputError

CHECKPOINT_VERSION = 2
_READABLE = (1, CHECKPOINT_VERSION)
MANIFEST = "manifest.json"


class Manifest(BaseModel):
    version: int = CHECKPOINT_VERSION
    step: int
    prompts_drawn: int = 0  # by the steps that `train` has made, over all epochs
    optimizer_steps: dict[str, int]  # for "policy", and perhaps "critic"
    shapes: dict[str, tuple[int, ...]]  # of the policy's tensors
    files: dict[str, int]  # sizes in bytes
    checksums: dict[str, int] = {}  # the files' CRC-32s, from version 2 on


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


def read_manifest(folder: Path, shapes: dict[str, tuple[int, ...]], has_critic: bool) -> Manifest:
    """The manifest of a whole checkpoint that fits this model and algorithm."""
    try:
        raw = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: not a checkpoint: {error}") from None
    version = raw.get("version") if isinstance(raw, dict) else None
    if version not in _READABLE:
        raise InputError(
            f"{folder}: checkpoint version {version}; this release reads up to {CHECKPOINT_VERSION}"
        )
    try:
        manifest = Manifest.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"{folder / MANIFEST}: damaged at {error.errors()[0]['loc']}") from None
    for name, size in manifest.files.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise InputError(f"{folder / name}: missing or cut short; it had {size:,} bytes")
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
