"""What a plan leaves unused, as shares of the devices' time."""

from dataclasses import dataclass
from itertools import chain

from rl_dpsched._plan import Plan, Step


@dataclass(frozen=True, kw_only=True)
class Waste:
    """One row of the command's table."""

    dp: int
    cp: int
    tp: int
    max_tokens: int | None
    micro_batches: float
    peak_tokens: int
    over_cap: int
    fill: float
    balance: float
    padding: float
    idle: float
    bubble: float
    waste: float


def micro_batch_costs(plan: Plan, step: Step) -> list[list[float]]:
    return [[sum(plan.costs[i] for i in batch) for batch in rank] for rank in step.ranks]


def waste_of(plan: Plan, pp: int, vpp: int) -> Waste:
    layout = plan.layout
    mean = busiest = pipelined = 0.0
    for step in plan.steps:
        mean += sum(step.rank_costs) / layout.dp
        busiest += max(step.rank_costs)
        # Filling and draining a pipeline takes pp - 1 more turns of the slowest micro-batch.
        pipelined += max(
            sum(rank) + (pp - 1) * max(rank) / vpp for rank in micro_batch_costs(plan, step)
        )
    batches = chain.from_iterable(rank for step in plan.steps for rank in step.ranks)
    sizes = [layout.micro_batch_tokens(plan.lengths[i] for i in batch) for batch in batches]
    return Waste(
        dp=layout.dp,
        cp=layout.cp,
        tp=layout.tp,
        max_tokens=layout.max_tokens_per_gpu,
        micro_batches=sum(step.num_micro_batches for step in plan.steps) / len(plan.steps),
        peak_tokens=max(sizes) // layout.cp,
        over_cap=sum(size > (layout.token_cap or size) for size in sizes),
        fill=plan.fill,
        balance=plan.balance,
        padding=plan.padding,
        idle=max(0.0, 1 - mean / busiest),
        bubble=max(0.0, 1 - busiest / pipelined),
        waste=max(0.0, 1 - (1 - plan.padding) * mean / pipelined),
    )
