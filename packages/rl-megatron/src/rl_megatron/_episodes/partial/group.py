"""One group in progress, as all ranks know it and as its own rank plays it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from rl_megatron._episodes.mix import Pick
from rl_megatron._episodes.partial.episode import PausingEpisode
from rl_megatron._episodes.worker import Group
from rl_megatron._store.unfinished import EpisodeRecord, UnfinishedGroup


class PlayedGroup:
    """A group's task, on the rank that plays it.

    Args:
        episodes: Empty if it cannot be paused, and so is played to its end in its first round.
    """

    def __init__(self, task: asyncio.Task[Group], episodes: Sequence[PausingEpisode]) -> None:
        self.task = task
        self.episodes = episodes
        task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[Group]) -> None:
        for episode in self.episodes:  # after a failure they would never settle by themselves
            episode.settled.set()
        if not task.cancelled():
            task.exception()  # or asyncio would print each that follows the first

    @property
    def is_over(self) -> bool:
        return all(episode.is_over for episode in self.episodes)

    async def play_round(self, tokens: float, *, with_rewards: bool) -> None:
        """Return once each episode is over or has drawn `tokens`. Scoring may go on after that."""
        for episode in self.episodes if tokens and not self.task.done() else ():
            episode.begin_round(tokens)
        for episode in self.episodes:
            await episode.settled.wait()
        if self.task.done() or not self.episodes or (with_rewards and self.is_over):
            await self.result()

    async def result(self) -> Group:
        """The scored group. Whoever gives up waiting for it leaves the task as it is."""
        return await asyncio.shield(self.task)


@dataclass(eq=False)
class GroupInFlight:
    """All ranks hold the same of it, but for `played` and `record`, which only its `rank` has.

    Attributes:
        version: Of the weights that it began with.
        ended: The step and the round in which its last episode ended.
        is_equal: Whether its rewards are known to be all the same.
        result: Its scored episodes, once they have been gathered.
        record: Its episodes' turns in the checkpoint that it came from.
    """

    pick: Pick
    rank: int
    version: int
    ended: tuple[int, int] | None = None
    is_equal: bool = False
    result: Group | None = None
    played: PlayedGroup | None = None
    record: Sequence[EpisodeRecord] = ()

    def stored(self) -> UnfinishedGroup:
        episodes = self.played.episodes if self.played else ()
        records = tuple(episode.record() for episode in episodes)
        pick = self.pick
        return UnfinishedGroup(
            pick.source, pick.position, self.rank, self.version, self.ended, records
        )
