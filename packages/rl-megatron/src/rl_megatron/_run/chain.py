"""The digests that tie an exact run's log together, and finding where a log was edited.

A step's `step_digest` covers the one before it, its metrics and its episodes. An evaluation has an
`eval_digest` beside the chain, since two runs may train alike and evaluate at other steps.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_megatron._logs.loggers import without_nan
from rl_megatron._logs.metrics import depends_on_machine
from rl_megatron._logs.reading import Row, logged_rows
from rl_megatron._store.log_files import TAGS
from rl_megatron._store.starts import Start

STEP_DIGEST = "step_digest"
EVAL_DIGEST = "eval_digest"
_DIGEST_BYTES = 6  # so that the number survives as a float, in any reader of JSON
_TAG_DIGITS = 4


@dataclass(frozen=True)
class StepLog:
    """A step's rows in the logs, as they read back.

    Attributes:
        tags: Four hex digits for each metric, episode, sample and tensor. A digest only shows that
            something differs; these tell which.
    """

    metrics: Row
    episodes: list[Row]
    held_out: list[Row]
    tags: Row

    @classmethod
    def of(
        cls, metrics: Mapping[str, float], episodes: Sequence[Row], held_out: Sequence[Row] = ()
    ) -> "StepLog":
        """What logging these will give."""
        rows = json.loads(json.dumps([without_nan(metrics), episodes, held_out], default=str))
        return cls(rows[0], rows[1], rows[2], {})

    @property
    def step(self) -> int:
        return int(self.metrics["step"])

    def results(self, *, of_evaluation: bool = False) -> Row:
        """The metrics that an exact run must repeat, by name."""
        return {
            name: value
            for name, value in sorted(self.metrics.items())
            if name.startswith("eval_") == of_evaluation
            and name not in (STEP_DIGEST, EVAL_DIGEST)
            and not depends_on_machine(name)
        }

    def digests(self, previous: int) -> dict[str, int]:
        digests = {STEP_DIGEST: _digest(previous, self.results(), self.episodes)}
        if evaluation := self.results(of_evaluation=True):
            digests[EVAL_DIGEST] = _digest(digests[STEP_DIGEST], evaluation, self.held_out)
        return digests

    def own_tags(self) -> dict[str, str]:
        metrics = (_bytes(list(item)) for item in self.results().items())
        episodes = (_bytes(portable(row)) for row in self.episodes)
        return {"metrics": tags_of(metrics), "episodes": tags_of(episodes)}


def portable(episode: Row) -> Row:
    """Its row without the paths in it, as a run is the same wherever its files lie."""
    kept = {name: value for name, value in episode.items() if name != "file"}
    return kept | ({"error": True} if "error" in kept else {})


def tags_of(contents: Iterable[bytes]) -> str:
    return "".join(f"{zlib.crc32(content):08x}"[:_TAG_DIGITS] for content in contents)


def first_other_tag(logged: object, found: str) -> int | None:
    """The index of the first tag that differs, if both are of the same number of things."""
    if not isinstance(logged, str) or len(logged) != len(found):
        return None
    differing = (at for at, pair in enumerate(zip(logged, found, strict=True)) if len({*pair}) > 1)
    return next((at // _TAG_DIGITS for at in differing), None)


def logged_steps(folder: Path) -> Iterator[StepLog]:
    """It reads each file once, a step at a time."""
    episodes, held_out, tags = (
        _Reader(folder / name) for name in ("samples.jsonl", "eval_samples.jsonl", TAGS)
    )
    for _, metrics in logged_rows(folder / "metrics.jsonl"):
        step = metrics["step"]
        evaluated = [row for row in held_out.up_to(step) if row["step"]]  # step 0 has no digest
        yield StepLog(metrics, episodes.up_to(step), evaluated, [{}, *tags.up_to(step)][-1])


def first_edit(folder: Path, starts: Sequence[Start], saved: Mapping[int, int]) -> str | None:
    """A sentence on where the log is no longer what the run wrote, if anywhere.

    `saved` has the digests that checkpoints hold, by their step.
    """
    starts_at = {start.first_step: start for start in starts}
    start = starts[0]
    expected = start.first_step
    # A start without a record does not tell what its first step was chained to.
    previous = start.previous_digest if start.depends_on or expected == 1 else None
    for log in logged_steps(folder):
        if log.step != expected:
            return f"metrics.jsonl has step {log.step} where step {expected} belongs"
        expected += 1
        start = starts_at.get(log.step, start)
        # Only exact runs have digests, and those of earlier releases had none.
        is_chained = STEP_DIGEST in log.metrics or (
            start.depends_on and start.settings.get("exact")
        )
        if previous is None or not is_chained:
            previous = log.metrics.get(STEP_DIGEST, 0)
            continue
        digests = log.digests(previous)
        previous = digests[STEP_DIGEST]
        if log.metrics.get(STEP_DIGEST) != previous:
            return f"{_edited_part(log)} of step {log.step} is not what the run wrote"
        if log.metrics.get(EVAL_DIGEST) != digests.get(EVAL_DIGEST):
            return f"the evaluation of step {log.step} is not what the run wrote"
        if saved.get(log.step, previous) != previous:
            return f"the checkpoint of step {log.step} holds another digest of the steps so far"
    if missing := [step for step in saved if step >= expected]:
        return f"metrics.jsonl ends at step {expected - 1}, and a checkpoint has step {missing[0]}"
    return None


def _edited_part(log: StepLog) -> str:
    found = log.own_tags()
    if (index := first_other_tag(log.tags.get("episodes"), found["episodes"])) is not None:
        return f"episode {index}"
    if (index := first_other_tag(log.tags.get("metrics"), found["metrics"])) is not None:
        return f"the metric {list(log.results())[index]}"
    for kind, tags in found.items():
        if log.tags.get(kind, tags) != tags:
            return f"the number of {kind}"
    return "the digest, or a row,"


class _Reader:
    def __init__(self, path: Path) -> None:
        self._rows = (row for _, row in logged_rows(path))
        self._next = next(self._rows, None)

    def up_to(self, step: float) -> list[Row]:
        """So a row that is out of its place counts for some step, and spoils that one's digest."""
        rows = []
        while self._next is not None and self._next["step"] <= step:
            rows.append(self._next)
            self._next = next(self._rows, None)
        return rows


def _digest(previous: int, metrics: Row, episodes: Sequence[Row]) -> int:
    content = _bytes([previous, metrics, [portable(row) for row in episodes]])
    return int.from_bytes(hashlib.sha256(content).digest()[:_DIGEST_BYTES])


def _bytes(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True).encode()
