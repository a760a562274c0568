"""`starts.json`: the settings and inputs that each stretch of a run was made with.

A resume may change any of them, and its checkpoint is deleted in time, so `replay` needs this list.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from rl_megatron._errors import InputError
from rl_megatron._files import ledger, replace_text
from rl_megatron._store.manifest import Dependencies

STARTS = "starts.json"


class GivenRollouts(BaseModel):
    """What `step` trained on. Samples that were passed from Python have no path."""

    path: str | None
    reward_key: str | None = None


class Start(BaseModel):
    """One call of `train` or `step`. It made the steps up to the next start's first."""

    first_step: int
    settings: dict[str, Any]  # as in `resolved.toml`
    arithmetic: int = 1
    depends_on: Dependencies | None = None
    origin: str | None = None  # the checkpoint that it went on from
    ahead: int = 0  # how many steps' episodes that checkpoint had drawn already
    previous_digest: int = 0  # what the digest of its first step is chained to
    rollouts: GivenRollouts | None = None  # only from `step`
    sampler: str | None = None  # where its answers came from, if not from the built-in engine


_FORMAT = TypeAdapter(list[Start])


def read_starts(folder: Path) -> list[Start]:
    """Oldest first. A run of an earlier release has none."""
    try:
        return _FORMAT.validate_python(json.loads((folder / STARTS).read_bytes()))
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{folder / STARTS}: it is not as the run wrote it: {cause}") from None


def add_start(folder: Path, start: Start, *, goes_on: bool) -> None:
    """Drops the starts whose steps were lost, and are now to be made again."""
    try:
        starts = read_starts(folder) if goes_on else []
    except InputError:  # which must not keep the run from going on
        ledger.move_aside(folder / STARTS)
        starts = []
    starts = [*(one for one in starts if one.first_step < start.first_step), start]
    replace_text(folder / STARTS, json.dumps([one.model_dump() for one in starts]) + "\n")
