"""The files that a path, a glob or a folder stands for."""

import glob
import os
import re
from pathlib import Path

from rl_envs._errors import InputError, escaped

_DATA = re.compile(r"[^._].*\.(jsonl?|ndjson|parquet|csv|tsv)(\.gz)?", re.IGNORECASE)
_SPLITS = {
    "train": {"train", "training"},
    "test": {"test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev"},
}


def find_files(place: str | os.PathLike[str]) -> list[Path]:
    """In the order of their names. A missing file is returned, for its reader to refuse."""
    path = Path(place)
    if os.path.isdir(path):
        return _in_folder(path)
    # A folder that exists is no part of the pattern, even if its name holds a bracket.
    root = next((parent for parent in path.parents if os.path.isdir(parent)), Path())
    if os.path.lexists(path) or glob.escape(pattern := os.path.relpath(path, root)) == pattern:
        return [path]
    matches = (root / name for name in glob.glob(pattern, root_dir=root, recursive=True))
    if not (files := sorted({match for match in matches if not match.is_dir()})):
        raise InputError(escaped(f"{path}: no file matches"))
    return files


def _in_folder(folder: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(escaped(f"{folder}: cannot read the folder: {error.strerror}")) from None
    if {"dataset_info.json", "dataset_dict.json"} & set(names):
        raise InputError(
            escaped(f'{folder}: `datasets` saved this folder; name it as {{ dataset = "FOLDER" }}')
        )
    names = [name for name in names if _DATA.fullmatch(name) and not (folder / name).is_dir()]
    if not names:
        raise InputError(
            escaped(f"{folder}: the folder holds no JSON Lines, Parquet or CSV file")
            + "; a glob such as **/*.parquet reaches into its subfolders"
        )
    words = {name: set(re.findall("[a-z]+", name.lower())) for name in names}
    train, test = ({name for name in names if words[name] & own} for own in _SPLITS.values())
    if train - test and test - train:
        raise InputError(
            escaped(f"{folder}: it holds several splits, as {min(train - test)} and ")
            + escaped(f"{min(test - train)}; choose one with a glob")
        )
    return [folder / name for name in names]
