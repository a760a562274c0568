"""The groups that partial rollouts have begun and no step has taken, and their checkpoint files.

An environment or an agent cannot be saved. So an episode is kept as the answers that it was given,
and a resume plays those into a new one.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch.distributed as dist
from pydantic import TypeAdapter

from rl_megatron._dist.folders import Files
from rl_megatron._generate.interface import StopReason
from rl_megatron._store.manifest import damaged

_FILE = "unfinished-{:05d}.jsonl"  # one from each rank, with a line for each group that it plays
_INDEX = "unfinished.json"  # all the groups, without their episodes


@dataclass(frozen=True)
class Turn:
    """A request of an episode's, and as much of its answer as has been drawn.

    Attributes:
        request: A digest, by which a resume tells whether the episode asks for the same again.
        stop_reason: `None` while the answer is unfinished.
    """

    request: str
    tokens: tuple[int, ...] = ()
    versions: tuple[int, ...] = ()
    log_probs: tuple[float, ...] | None = None
    kept_ids: tuple[Sequence[int], ...] | None = None
    routed_experts: tuple[list[list[int]], ...] | None = None
    vocab_size: int | None = None
    stop_reason: StopReason | None = None


@dataclass(frozen=True)
class EpisodeRecord:
    turns: tuple[Turn, ...] = ()
    is_over: bool = False


@dataclass(frozen=True)
class UnfinishedGroup:
    """All ranks know every such group, and only `rank` has its `episodes`.

    Attributes:
        position: Of its prompt, in the source.
        version: Of the weights that it began with. `None` if it waits to begin again.
        ended: The step and the round in which its last episode ended, if it has.
    """

    source: str
    position: int
    rank: int = 0
    version: int | None = None
    ended: tuple[int, int] | None = None
    episodes: tuple[EpisodeRecord, ...] = ()


_GROUPS = TypeAdapter(list[UnfinishedGroup])
_EPISODES = TypeAdapter(tuple[EpisodeRecord, ...])


def unfinished_files(groups: Sequence[UnfinishedGroup]) -> Files:
    """This rank's files."""
    rank = dist.get_rank()
    own = [group for group in groups if group.rank == rank]
    files = {}
    if own:
        files[_FILE.format(rank + 1)] = functools.partial(_write_episodes, own)
    if groups and rank == 0:
        files[_INDEX] = functools.partial(_write_index, groups)
    return files


def _write_episodes(groups: Sequence[UnfinishedGroup], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(_EPISODES.dump_json(group.episodes) + b"\n" for group in groups)


def _write_index(groups: Sequence[UnfinishedGroup], path: Path) -> None:
    path.write_bytes(_GROUPS.dump_json([replace(group, episodes=()) for group in groups]))


def read_unfinished(folder: Path, files: Collection[str]) -> tuple[UnfinishedGroup, ...]:
    """Deal the groups out among the present ranks, each of which reads its own groups' episodes."""
    if _INDEX not in files:
        return ()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    name = _INDEX
    try:
        stored = _GROUPS.validate_json((folder / name).read_bytes())
        # The index lists one source after another, so each source is spread evenly too.
        groups = [replace(group, rank=at % ranks) for at, group in enumerate(stored)]
        for writer in {group.rank for group in stored[rank::ranks]}:
            name = _FILE.format(writer + 1)
            places = [at for at, group in enumerate(stored) if group.rank == writer]
            with (folder / name).open("rb") as lines:
                for at, line in zip(places, lines, strict=True):
                    if at % ranks == rank:
                        groups[at] = replace(groups[at], episodes=_EPISODES.validate_json(line))
    except (OSError, ValueError) as error:
        raise damaged(folder, name, str(error)) from None
    return tuple(groups)
