"""Which episodes go on the page, when a run has more than fit.

A first pass over the log notes where each group lies and what its rewards are. Then groups are
read back in the order of their claim to a place, until the page is full.
"""

import base64
import json
import re
import statistics
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from rl_envs.support import escaped
from rl_megatron._commands.report.packing import Pack
from rl_megatron._commands.report.records import group_record, image_digests, shortened
from rl_megatron._data.images import thumbnail_name
from rl_megatron._data.sample import is_finite
from rl_megatron._errors import InputError, shown
from rl_megatron._logs.excerpts import in_turn, source_of
from rl_megatron._logs.reading import Row, logged_rows

T = TypeVar("T")
Key = TypeVar("Key")

# Of each held-out prompt, where they do not all fit.
_MOST_EVALUATIONS = 17
_MOST_ANSWERS = 4
# Characters of one text. The shorter limits are for when not even one group would fit.
_LONGEST_TEXTS = (100_000, 4_000, 200)
_DIGEST = re.compile("[0-9a-f]{32}")  # so that a log cannot name any other file
_MOST_IMAGE_BYTES = 1 << 20


@dataclass(slots=True)
class _LoggedGroup:
    """The episodes of one prompt at one step."""

    step: float
    source: str
    prompt: Hashable  # equal for a held-out prompt at every step
    offsets: list[int]
    rewards: list[float]


def training_episodes(path: Path, last_step: float, warned: Sequence[int], pack: Pack) -> str:
    """Fill `pack` with groups, and say how they were chosen. `warned` are steps to take first."""
    if not (groups := _index(path, last_step, lambda row: None)):
        return "This run has no samples.jsonl, or no episode in it."
    steps = _split(groups, lambda group: group.step)
    spread = _spread(sorted(steps))
    order = dict.fromkeys([*spread[:2], *(step for step in warned if step in steps), *spread])
    taken = []
    with path.open("rb") as file:
        for group in _by_claim([steps[step] for step in order]):
            if not _add(pack, group_record(_read(file, group, group.offsets)), path.parent):
                break
            taken.append(group)
    if len(taken) == len(groups):
        return f"Every episode is here: {_count(groups):,} in all."
    return (
        f"{_count(taken):,} of {_count(groups):,} episodes fit here, in whole groups from "
        f"{len({group.step for group in taken}):,} of {len(steps):,} steps: the first, the last, "
        "those at which a warning starts, and others evenly spread. From each source, a step gives "
        "its first group and the groups of its best and worst episodes, and then others while "
        "there is room. So extremes are more common here than in samples.jsonl, which has them all."
    )


def held_out_episodes(path: Path, last_step: float, pack: Pack) -> str:
    """Fill `pack` with prompts, each with its answers over time, and say how they were chosen."""
    if not (groups := _index(path, last_step, _prompt_key)):
        return "This run has no eval_samples.jsonl, or no answer in it."
    prompts = list(_split(groups, lambda group: group.prompt).values())
    is_thinned = path.stat().st_size > pack.room.text
    taken = episodes = 0
    with path.open("rb") as file:
        for history in in_turn(_split(prompts, lambda history: history[0].source).values()):
            history = _spread(history)[: _MOST_EVALUATIONS if is_thinned else None]
            history.sort(key=lambda group: group.step)
            rows = []
            for group in history:
                rows += _read(file, group, group.offsets[: _MOST_ANSWERS if is_thinned else None])
            evaluations = [
                {"step": one.step, "answers": len(one.offsets), "reward": _mean(one.rewards)}
                for one in history
            ]
            if not _add(pack, group_record(rows) | {"evaluations": evaluations}, path.parent):
                break
            taken += 1
            episodes += len(rows)
    if episodes == _count(groups):
        return f"Every held-out prompt is here with its answers: {len(prompts):,} in all."
    thinned = (
        f" Each has its first {_MOST_ANSWERS} answers at most, from up to {_MOST_EVALUATIONS} "
        "evenly spread evaluations; the mean rewards are of all its answers."
    )
    return (
        f"{taken:,} of {len(prompts):,} held-out prompts fit here: the first ones of each source."
        f"{thinned if is_thinned else ''} eval_samples.jsonl has them all."
    )


def _add(pack: Pack, record: dict[str, Any], run: Path) -> bool:
    """A record brings the pictures that none before it has."""
    images = _thumbnails(run, sorted(set(image_digests(record)) - pack.images))
    if images and pack.add(shortened(record, _LONGEST_TEXTS[0]) | {"images": images}):
        pack.images |= images.keys()
        return True
    if images and pack.text_bytes:
        return False
    limits = _LONGEST_TEXTS[:1] if pack.text_bytes else _LONGEST_TEXTS
    return any(pack.add(shortened(record, longest)) for longest in limits)


def _thumbnails(run: Path, digests: Sequence[str]) -> dict[str, str]:
    """In base64. The page says so where one is missing."""
    found = {}
    for digest in filter(_DIGEST.fullmatch, digests):
        path = run / thumbnail_name(digest)
        with suppress(OSError):
            if path.is_file() and not path.is_symlink() and path.stat().st_size < _MOST_IMAGE_BYTES:
                found[digest] = base64.b64encode(path.read_bytes()).decode()
    return found


def _index(path: Path, last_step: float, key: Callable[[Row], Hashable]) -> list[_LoggedGroup]:
    groups: dict[Hashable, _LoggedGroup] = {}
    for offset, row in logged_rows(path):
        # A step's metrics are written last, so a live run's later episodes may be incomplete.
        if (step := row["step"]) > last_step:
            continue
        index = row.get("group_index")
        place = (step, index) if isinstance(index, int | float | str) else offset
        if (group := groups.get(place)) is None:
            group = groups[place] = _LoggedGroup(step, source_of(row), key(row), [], [])
        group.offsets.append(offset)
        if not isinstance(reward := row.get("reward"), float | int | None):
            raise InputError(
                f"{escaped(str(path))}: step {step}: reward must be a number, not {shown(reward)}"
            )
        if reward is not None and is_finite(reward):
            group.rewards.append(reward)
    return list(groups.values())


def _prompt_key(row: Row) -> Hashable:
    """Its place is not enough, since a resume may have changed the file."""
    return hash(repr((row.get("group_index"), row.get("prompt"))))


def _by_claim(steps: Sequence[list[_LoggedGroup]]) -> Iterator[_LoggedGroup]:
    """First the telling groups of each step, and then the others, from the steps in turn."""
    others = []
    for groups in steps:
        telling: dict[int, _LoggedGroup] = {}  # by offset, as one may be picked twice
        for some in _split(groups, lambda group: group.source).values():
            picks = some[:1]
            if scored := [group for group in some if group.rewards]:
                picks.append(max(scored, key=lambda group: max(group.rewards)))
                picks.append(min(scored, key=lambda group: min(group.rewards)))
            telling |= {group.offsets[0]: group for group in picks}
        yield from telling.values()
        others.append([group for group in groups if group.offsets[0] not in telling])
    yield from in_turn(others)


def _spread(items: Sequence[T]) -> list[T]:
    """The first, the last, the middle, the quarters and so on, so that any start is well spread."""
    order = list(dict.fromkeys((0, len(items) - 1)))
    gaps = deque([(0, len(items) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            order.append(middle := (low + high) // 2)
            gaps += (low, middle), (middle, high)
    return [items[at] for at in order]


def _split(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    parts: dict[Key, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts


def _read(file: BinaryIO, group: _LoggedGroup, offsets: Sequence[int]) -> list[Row]:
    rows = []
    for offset in offsets:
        file.seek(offset)
        try:
            row = json.loads(file.readline())
        except ValueError:
            row = None
        if not isinstance(row, dict) or row.get("step") != group.step:  # a resume cuts the logs
            raise InputError(f"{escaped(str(file.name))} changed while it was read; try again")
        rows.append(row)
    return rows


def _count(groups: Iterable[_LoggedGroup]) -> int:
    return sum(len(group.offsets) for group in groups)


def _mean(rewards: Sequence[float]) -> float | None:
    return statistics.fmean(rewards) if rewards else None
