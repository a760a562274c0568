"""Episodes that are drawn and not yet trained on, and their file in a checkpoint."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_megatron._data.sample import Sample
from rl_megatron._errors import InputError

AHEAD = "episodes.json"


@dataclass(frozen=True)
class Drawn:
    """One step's data."""

    version: int  # the updates behind the weights that drew it
    prompts: int
    samples: list[Sample]
    rows: list[dict[str, Any]]  # for samples.jsonl, once they have their step
    metrics: dict[str, float]


def write_ahead(folder: Path, steps: Sequence[Drawn]) -> None:
    def simpler(value: Any) -> Any:
        if isinstance(value, Drawn | Sample):
            return vars(value)
        # A sampler may give arrays. A row's other values become text, as they do in its log.
        return value.tolist() if hasattr(value, "tolist") else str(value)

    (folder / AHEAD).write_text(json.dumps(list(steps), default=simpler))


def read_ahead(folder: Path) -> list[Drawn]:
    try:
        return [
            Drawn(**drawn | {"samples": [Sample(**fields) for fields in drawn["samples"]]})
            for drawn in json.loads((folder / AHEAD).read_bytes())
        ]
    except (OSError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{folder / AHEAD}: the checkpoint is damaged: {error!r}") from None
