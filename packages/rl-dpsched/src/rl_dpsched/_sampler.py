"""Plans as a `DataLoader`'s batch sampler."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal

from rl_dpsched._checks import whole_number
from rl_dpsched._cost import Cost
from rl_dpsched._layout import Layout
from rl_dpsched._planner import plan
from rl_dpsched._trees import PrefixTrees


class BatchSampler:
    """Gives a `DataLoader` one DP rank's micro-batches, as lists of sample indices.

    Every rank builds one with the same arguments but `rank`, and gets as many micro-batches as the
    others in each step, none of them empty. The arguments are `plan`'s; `seed=None` keeps the
    samples' order.

    Attributes:
        plan: This epoch's plan. The optimizer steps after each step's `num_micro_batches`.
    """

    def __init__(
        self,
        lengths: Sequence[int] | PrefixTrees,
        layout: Layout,
        *,
        rank: int,
        global_batch_size: int | None = None,
        rollout_ids: Sequence[Hashable] | None = None,
        cost: Cost | Sequence[float] | None = None,
        leftover: Literal["report", "last_step"] = "report",
        seed: int | None = 0,
    ) -> None:
        if leftover not in ("report", "last_step"):
            raise ValueError(f'leftover must be "report" or "last_step", got {leftover!r}')
        self._seed = None if seed is None else whole_number("seed", seed, least=0)
        self._make_plan = functools.partial(
            plan,
            lengths,
            layout,
            rollout_ids=rollout_ids,
            global_batch_size=global_batch_size,
            cost=cost,
            leftover=leftover,
            allow_empty=False,
        )
        self._plan_seed = self._seed_of(0)
        self.plan = self._make_plan(seed=self._plan_seed)
        self._rank = whole_number("rank", rank, least=0, most=layout.dp - 1)

    def set_epoch(self, epoch: int) -> None:
        """Shuffle and plan for this epoch. Call it on every rank before the epoch starts."""
        epoch = whole_number("epoch", epoch, least=0, most=2**32 - 1)
        # Planning a large data set takes a while, and loops call this for epoch 0 too.
        if (seed := self._seed_of(epoch)) != self._plan_seed:
            self.plan = self._make_plan(seed=seed)
            self._plan_seed = seed

    def _seed_of(self, epoch: int) -> int | None:
        return None if self._seed is None else self._seed << 32 | epoch

    def __iter__(self) -> Iterator[list[int]]:
        return (list(batch) for step in self.plan.steps for batch in step.ranks[self._rank])

    def __len__(self) -> int:
        return sum(step.num_micro_batches for step in self.plan.steps)
