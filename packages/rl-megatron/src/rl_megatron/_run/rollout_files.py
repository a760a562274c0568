"""`save_rollouts`: each step's samples, as a file that `step` reads."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from rl_megatron._data.sample import Sample, plain
from rl_megatron._files import replace_text, writing


def save_rollouts(out: Path, step: int, samples: Sequence[Sample]) -> None:
    """Files of later steps go: they are from a run that was discarded, or cut back to here."""
    folder = out / "rollouts"
    with writing(folder):
        folder.mkdir(exist_ok=True)
        for path in folder.glob("step-*.jsonl"):
            if (number := path.stem.removeprefix("step-")).isdecimal() and int(number) > step:
                path.unlink()
    replace_text(folder / f"step-{step:06d}.jsonl", "".join(map(_line, samples)))


def _line(sample: Sample) -> str:
    fields = {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    return json.dumps({k: v for k, v in fields.items() if v is not None}, default=plain) + "\n"
