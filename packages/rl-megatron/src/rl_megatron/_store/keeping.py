"""Which of a run's checkpoints stay."""

import math
from collections.abc import Mapping

from pydantic import BaseModel


class Keeping(BaseModel):
    """The settings `keep_*`, and the held-out reward of each step that has been among the best."""

    last: int = 1
    every: int | None = None
    best: int = 0
    rewards: dict[int, float] = {}

    def after(self, step: int, metrics: Mapping[str, float]) -> "Keeping":
        """With this step among the best, if it is. Of equal steps, the earlier stays."""
        rewards = dict(self.rewards)
        if math.isfinite(reward := metrics.get("eval_reward", math.nan)):
            rewards[step] = reward
        ranked = sorted(rewards.items(), key=lambda item: (-item[1], item[0]))
        return self.model_copy(update={"rewards": dict(ranked[: self.best])})

    def wants(self, step: int) -> bool:
        """Whether this step is kept for its own sake, and so has to be saved."""
        return step in self.rewards or (self.every is not None and step % self.every == 0)

    def dropped(self, steps: list[int]) -> list[int]:
        """Of these saved steps, which rise."""
        return [step for step in steps[: -self.last] if not self.wants(step)]
