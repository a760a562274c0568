"""Episodes that are drawn and not yet trained on, or not yet logged, and their checkpoint files."""

import json
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from rl_megatron._data.rank_local import RankLocal, kept_on_rank, local_values, owner_rank
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import together
from rl_megatron._dist.folders import Files
from rl_megatron._dist.large_values import from_all_large
from rl_megatron._store.images import image_arrays, with_stored_images
from rl_megatron._store.manifest import PENDING_LOG, damaged
from rl_megatron._store.progress import Progress, Taken
from rl_megatron._store.unfinished import UnfinishedGroup, unfinished_files

AHEAD = "episodes.json"
_ARRAYS = "tokens-{:05d}.npz"  # one from each rank, with the per-token fields of some samples
_FAULTS = (OSError, LookupError, RecursionError, TypeError, ValueError, zipfile.BadZipFile)


@dataclass(frozen=True)
class StepData:
    """One step's data."""

    version: int  # the updates behind the weights that drew it
    prompts: int
    samples: list[Sample]
    rows: list[dict[str, Any]]  # for samples.jsonl, once they have their step
    metrics: dict[str, float]
    taken: dict[str, Taken] = field(default_factory=dict)  # by source; empty before version 4
    # What partial rollouts left in progress after this draw. None leaves the run's as they are.
    unfinished: tuple[UnfinishedGroup, ...] | None = None


@dataclass(frozen=True)
class PendingLog:
    """A step that has been made, and is logged once it has its evaluation."""

    metrics: dict[str, float]
    rows: list[dict[str, Any]]
    tags: dict[str, str] = field(default_factory=dict)  # of an exact step's samples and tensors


def with_unfinished(progress: Progress, steps: Sequence[StepData]) -> Progress:
    """The progress, with the groups that are unfinished once these steps have been drawn."""
    left = [drawn.unfinished for drawn in steps if drawn.unfinished is not None]
    return replace(progress, unfinished=left[-1]) if left else progress


def episode_files(
    steps: Sequence[StepData], pending: PendingLog | None, progress: Progress | None = None
) -> Files:
    """This rank's files. What they refer to is never changed, so it needs no copy."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    arrays: dict[str, Any] = image_arrays(sample for drawn in steps for sample in drawn.samples)
    described = []
    number = 0
    for drawn in steps:
        samples = []
        for sample in drawn.samples:
            fields = vars(sample) | local_values(sample)
            fields["images"] = [image.digest for image in sample.images or ()]
            names = [k for k, v in vars(sample).items() if isinstance(v, np.ndarray | RankLocal)]
            writer = number % ranks if (held := owner_rank(sample)) is None else held
            if writer == rank:
                arrays |= {f"{number}.{name}": fields[name] for name in names}
            stored = {"file": _ARRAYS.format(writer + 1), "names": names} if names else None
            samples.append({k: v for k, v in fields.items() if k not in names} | {"arrays": stored})
            number += 1
        described.append(vars(drawn) | {"samples": samples, "unfinished": None})
    # Only those after the last draw: a resume never draws one of `steps` again.
    files = dict(unfinished_files(with_unfinished(progress or Progress(), steps).unfinished))
    if arrays:
        files[_ARRAYS.format(rank + 1)] = lambda path: np.savez(path, **arrays)
    if steps and rank == 0:
        files[AHEAD] = lambda path: _write_json(path, described)
    if pending is not None and rank == 0:
        files[PENDING_LOG] = lambda path: _write_json(path, vars(pending))
    return files


def read_episodes(folder: Path, files: Collection[str]) -> tuple[list[StepData], PendingLog | None]:
    """All ranks call it. Each reads some samples, and keeps their large fields."""
    pending = None
    if PENDING_LOG in files:
        pending = together(lambda: PendingLog(**json.loads((folder / PENDING_LOG).read_bytes())))
    return _read_ahead(folder) if AHEAD in files else [], pending


def _read_ahead(folder: Path) -> list[StepData]:
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def read() -> tuple[list[StepData], list[Sample]]:
        try:
            steps = [StepData(**drawn) for drawn in json.loads((folder / AHEAD).read_bytes())]
            every = list(enumerate(fields for drawn in steps for fields in drawn.samples))
            share = every[len(every) * rank // ranks : len(every) * (rank + 1) // ranks]
            return steps, [kept_on_rank(rank, sample) for sample in _read_samples(folder, share)]
        except _FAULTS as error:
            raise damaged(folder, AHEAD, repr(error)) from None

    steps, share = together(read)
    samples = (sample for some in from_all_large(share) for sample in some)
    return [replace(drawn, samples=[next(samples) for _ in drawn.samples]) for drawn in steps]


def _read_samples(folder: Path, share: Sequence[tuple[int, Any]]) -> list[Sample]:
    """Version 2 has all of a sample in its JSON."""
    by_file: dict[str, list[tuple[int, str, dict[str, Any]]]] = {}
    for number, fields in share:
        if stored := fields.pop("arrays", None):
            wanted = by_file.setdefault(Path(stored["file"]).name, [])
            wanted += [(number, name, fields) for name in stored["names"]]
    for file, wanted in by_file.items():
        with np.load(folder / file, allow_pickle=False) as arrays:
            for number, name, fields in wanted:
                fields[name] = arrays[f"{number}.{name}"]
    samples = [Sample(**fields) for _, fields in share]
    return with_stored_images(samples, sorted(folder.glob("tokens-*.npz")))


def _write_json(path: Path, content: object) -> None:
    def simpler(value: Any) -> Any:
        # A row's other values become text, as they do in its log.
        return value.tolist() if hasattr(value, "tolist") else str(value)

    path.write_text(json.dumps(content, default=simpler))
