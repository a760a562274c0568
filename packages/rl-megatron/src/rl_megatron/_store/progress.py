"""How far a run has come in each source of prompts, and what it has learnt of each prompt."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypedDict

from pydantic import TypeAdapter

from rl_megatron._store.manifest import damaged
from rl_megatron._store.unfinished import UnfinishedGroup, read_unfinished

PROGRESS = "progress.json"


class PromptRecord(NamedTuple):
    """A prompt's results, in one group of answers or in all so far."""

    place: str  # its file and line, for whoever reads the checkpoint
    passed: int
    answers: int
    streak: int  # how many answers in a row, in whole groups, have had `reward`
    reward: float
    position: int  # in its source, when it was last drawn

    def followed_by(self, later: "PromptRecord") -> "PromptRecord":
        goes_on = later.streak and later.reward == self.reward
        return later._replace(
            passed=self.passed + later.passed,
            answers=self.answers + later.answers,
            streak=later.streak + (self.streak if goes_on else 0),
        )


class Taken(TypedDict):
    """What one step took from one source. It is JSON, as a checkpoint may hold it."""

    positions: int  # the prompts drawn, and those passed over as they rested
    results: list[tuple[str, PromptRecord]]  # by the prompt's key


@dataclass(frozen=True)
class Progress:
    """It is never changed, so a save or an undo needs no copy. A lone source's name is "".

    Attributes:
        positions: Where each source stands, counting over all of its epochs.
        records: For each source, the results of finished steps by the prompt's key.
        unfinished: The groups that partial rollouts have begun, and no step has taken. `positions`
            are past their prompts. They have files of their own.
    """

    positions: Mapping[str, int] = field(default_factory=dict)
    records: Mapping[str, Mapping[str, PromptRecord]] = field(default_factory=dict)
    unfinished: tuple[UnfinishedGroup, ...] = ()

    def moved(self, steps: Iterable[Mapping[str, Taken]]) -> "Progress":
        """Past these steps' prompts, without their results: the steps are not finished."""
        positions = dict(self.positions)
        for step in steps:
            for source, taken in step.items():
                positions[source] = positions.get(source, 0) + taken["positions"]
        return replace(self, positions=positions)

    def after(self, step: Mapping[str, Taken]) -> "Progress":
        """Once this step is finished."""
        records = dict(self.records)
        for source, taken in step.items():
            known = records[source] = dict(records.get(source, {}))
            for key, values in taken["results"]:
                result = PromptRecord(*values)  # a list, if it came from a checkpoint
                known[key] = known[key].followed_by(result) if key in known else result
        return replace(self.moved([step]), records=records)

    def write(self, path: Path) -> None:
        path.write_bytes(_FORMAT.dump_json(self, exclude={"unfinished"}))


_FORMAT = TypeAdapter(Progress)


def read_progress(folder: Path, files: Collection[str], prompts_drawn: int) -> Progress:
    """A checkpoint without the file has had a lone source, which stands at `prompts_drawn`."""
    if PROGRESS not in files:
        return Progress({"": prompts_drawn})
    try:
        progress = _FORMAT.validate_json((folder / PROGRESS).read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(folder, PROGRESS, str(error)) from None
    return replace(progress, unfinished=read_unfinished(folder, files))
