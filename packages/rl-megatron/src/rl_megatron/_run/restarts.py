"""How a start that follows a lost rank knows what the earlier starts of its command have done."""

import json
import math
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rl_megatron._store.folder import RunFolder

# A lost node's lock lasts until the file server gives up on it, which takes NFS 90 s.
_LOCK_SECONDS = 300


@dataclass(frozen=True)
class Signature:
    """What one call of `train` leaves in its folder, once any older run there is out of the way.

    A restart that finds it resumes. One that does not must start as the command was told to: after
    `--overwrite`, the checkpoints there may still be those of the run that is to be discarded.
    """

    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def write(self, folder: RunFolder, logged_steps: int) -> None:
        folder.sign(f"{self.name} {logged_steps}")

    def find(self, out: Path) -> int | None:
        """How many steps were logged before the command, if it has signed the folder."""
        name, _, steps = RunFolder(out).signature(_LOCK_SECONDS).partition(" ")
        return int(steps) if name == self.name else None


def logged_after(folder: RunFolder, step: int) -> list[dict[str, float]]:
    """The metrics of the later steps, some of which the lost ranks made."""
    history = []
    for line in (folder.path / "metrics.jsonl").read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError):  # a line of the user's own
            row = json.loads(line)
            if row["step"] > step:
                history.append({name: math.nan if x is None else x for name, x in row.items()})
    return history
