"""Which of a run's checkpoints stay."""

import math
from collections.abc import Mapping, Sequence

from pydantic import BaseModel


class Retention(BaseModel):
    """The settings `keep_last`, `keep_every` and `keep_best`, and what they have chosen so far."""

    last: int = 1
    every: int | None = None
    best: int = 0
    rewards: dict[int, float] = {}  # the held-out reward of each of the best steps
    pinned: list[int] = []  # kept by the settings of an earlier start, and so never removed

    def changed_to(
        self, saved: Sequence[int], last: int, every: int | None, best: int
    ) -> "Retention":
        """The rules of a resume. Of the `saved` steps, whatever the old rules kept stays."""
        pinned = set(self.pinned)
        if last < self.last:
            pinned.update(saved[-self.last :])
        if self.every is not None and every != self.every:
            pinned.update(step for step in saved if step % self.every == 0)
        if best < self.best:
            pinned.update(self.rewards)
        return Retention(
            last=last, every=every, best=best, rewards=self.rewards, pinned=sorted(pinned)
        )

    def after(self, step: int, metrics: Mapping[str, float]) -> "Retention":
        """With this step among the best, if it is. Of equal steps, the earlier stays."""
        rewards = dict(self.rewards)
        if math.isfinite(reward := metrics.get("eval_reward", math.nan)):
            rewards[step] = reward
        ranked = sorted(rewards.items(), key=lambda item: (-item[1], item[0]))
        return self.model_copy(update={"rewards": dict(ranked[: self.best])})

    def wants(self, step: int) -> bool:
        """Whether this step is kept for its own sake, and so has to be saved."""
        is_multiple = self.every is not None and step % self.every == 0
        return is_multiple or step in self.rewards or step in self.pinned

    def dropped(self, saved: Sequence[int]) -> list[int]:
        """Which of these steps, given in rising order, to delete."""
        return [step for step in saved[: -self.last] if not self.wants(step)]
