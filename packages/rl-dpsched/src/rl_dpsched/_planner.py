"""The entry point: check the arguments, cut rollouts into steps and place each step."""

import math
from collections.abc import Hashable, Mapping, Sequence, Sized
from typing import Literal, get_args

from rl_dpsched._checks import as_list, round_up, sample_lengths, whole_number
from rl_dpsched._cost import Cost, checked_cost, sample_costs
from rl_dpsched._layout import Layout
from rl_dpsched._padded import costs_at_longest, place_padded
from rl_dpsched._placement import DEFAULT_TOLERANCE, place
from rl_dpsched._plan import Plan, assemble
from rl_dpsched._rollouts import fill_steps, number_rollouts, shuffled, warn_of_leftover
from rl_dpsched._tree_placement import TreeSearch
from rl_dpsched._trees import PrefixTrees, trie_of

Leftover = Literal["report", "carry", "last_step"]


def plan(
    lengths: Sequence[int] | PrefixTrees,
    layout: Layout,
    *,
    rollout_ids: Sequence[Hashable] | None = None,
    global_batch_size: int | None = None,
    cost: Cost | Sequence[float] | None = None,
    leftover: Leftover = "report",
    carry_from: Plan | None = None,
    allow_empty: bool = True,
    tolerance: float = DEFAULT_TOLERANCE,
    seed: int | None = None,
) -> Plan:
    """Decide which step, DP rank and micro-batch each sample trains in.

    Each step's ranks are balanced first, then given the fewest micro-batches that the limit
    allows, which are then evened out. The same arguments give the same plan in every process.

    Args:
        lengths: Each sample's tokens, prompt included and without padding. Or the samples'
            `PrefixTrees`: a micro-batch then holds, and costs, only its distinct tokens.
        layout: The parallel sizes and the limit on a micro-batch.
        rollout_ids: One id a sample. Samples that share one train in the same step. By default
            each sample is a rollout.
        global_batch_size: Rollouts in a step, taken in order of first appearance. By default all
            of them make one step.
        cost: A `CostModel`, any function from a padded length to a cost, or each sample's cost.
            By default a sample costs its tokens.
        leftover: What happens to rollouts that do not fill a step. `"report"` lists their samples
            in `Plan.leftover` and warns, or raises if there is no full step. `"carry"` lists them
            for the next call's `carry_from`. `"last_step"` trains them as a smaller last step.
        carry_from: An earlier plan whose leftover goes first. The new plan's indices then count
            through `[earlier_samples[i] for i in carry_from.leftover] + new_samples`. Carried
            rollouts stay apart from new ones, even where ids repeat.
        allow_empty: Whether a rank with too few samples may run empty micro-batches. If not, the
            planner gives up balance to avoid them, and raises `ValueError` where it cannot.
        tolerance: How much heavier, relatively, the busiest rank may get to save micro-batches.
        seed: Shuffles the rollouts before they fill steps. Carried ones still go first.
    """
    trie = None
    if isinstance(lengths, PrefixTrees):
        trie = trie_of(lengths)
        lengths = trie.lengths[trie.leaves].tolist()
    lengths = sample_lengths("lengths", lengths)
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {type(layout).__name__}")
    if leftover not in get_args(Leftover):
        raise ValueError(f"leftover must be one of {get_args(Leftover)}, got {leftover!r}")
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number of 0 or more, got {tolerance!r}")
    if trie is not None:
        _check_for_trees(layout, cost, carry_from)
    if rollout_ids is None:
        rollouts = list(range(len(lengths)))
    else:
        rollouts = number_rollouts("rollout_ids", rollout_ids, len(lengths))
    if seed is not None:
        rollouts = shuffled(rollouts, whole_number("seed", seed, least=0))
    if carry_from is not None:
        lengths, rollouts = _after_carried(carry_from, lengths, rollouts)
    if not lengths and leftover != "carry":
        raise ValueError("lengths is empty: there is nothing to plan")

    steps, rest = _cut_steps(rollouts, global_batch_size, leftover)
    # Samples that share nothing go the plain way, and so get the same plan as their lengths.
    if trie is not None and trie.shares and (cost is None or callable(cost)):
        search = TreeSearch(trie, layout, cost, allow_empty=allow_empty, tolerance=tolerance)
        placed = [search.place(samples) for samples in steps]
        shared, costs = search.shared_and_costs(placed)
        return assemble(layout, placed, rest, lengths, rollouts, costs, shared)
    costs = _costs(cost, lengths, layout)
    if layout.pad_to:
        placed = [place_padded(s, lengths, costs, layout, allow_empty=allow_empty) for s in steps]
        costs = costs_at_longest(placed, lengths, costs)
        return assemble(layout, placed, rest, lengths, rollouts, costs)
    placements = (
        place(samples, lengths, costs, layout, allow_empty=allow_empty, tolerance=tolerance)
        for samples in steps
    )
    return assemble(layout, placements, rest, lengths, rollouts, costs)


def _check_for_trees(layout: Layout, cost: object, carry_from: Plan | None) -> None:
    if layout.micro_batch_size is not None or layout.pad_to:
        raise ValueError(
            "trees are packed by max_tokens_per_gpu, not by micro_batch_size or pad_to"
        )
    if cost is not None and not callable(cost):
        raise TypeError("for trees, cost must be a CostModel or a function of a length")
    if carry_from is not None:
        raise ValueError(
            "carry_from holds no tokens; put its leftover samples first in the PrefixTrees"
        )


def _costs(cost: Cost | Sequence[float] | None, lengths: list[int], layout: Layout) -> list[float]:
    if cost is None or callable(cost):
        unit = layout.sample_multiple
        return sample_costs(cost, [round_up(length, unit) for length in lengths])
    if not isinstance(cost, Sized) or isinstance(cost, str | Mapping):
        raise TypeError(
            "cost must be a CostModel or a function of a length, or each sample's cost, "
            f"got {type(cost).__name__}"
        )
    costs = as_list("cost", cost)
    if len(costs) != len(lengths):
        raise ValueError(f"cost has {len(costs)} entries for {len(lengths)} samples")
    return [checked_cost(f"cost[{index}]", value) for index, value in enumerate(costs)]


def _after_carried(
    earlier: Plan, lengths: list[int], rollouts: list[int]
) -> tuple[list[int], list[int]]:
    if not isinstance(earlier, Plan):
        raise TypeError(f"carry_from must be a Plan, got {type(earlier).__name__}")
    ids = [earlier.rollouts[i] for i in earlier.leftover]
    carried = number_rollouts("carry_from", ids, len(ids))
    count = len(set(carried))
    return (
        [earlier.lengths[i] for i in earlier.leftover] + lengths,
        carried + [count + rollout for rollout in rollouts],
    )


def _cut_steps(
    rollouts: list[int], global_batch_size: int | None, leftover: Leftover
) -> tuple[list[list[int]], list[int]]:
    count = max(rollouts, default=-1) + 1
    if global_batch_size is None:
        return fill_steps(rollouts, max(count, 1))
    per_step = whole_number("global_batch_size", global_batch_size)
    steps, rest = fill_steps(rollouts, per_step)
    if rest and leftover == "last_step":
        return [*steps, rest], []
    if rest and leftover == "report":
        advice = 'pass leftover="last_step" or "carry" to train them'
        if not steps:
            raise ValueError(
                f"num_rollouts ({count}) is under global_batch_size ({per_step}); {advice}"
            )
        warn_of_leftover(rollouts, rest, per_step, f"in Plan.leftover; {advice}", stacklevel=4)
    return steps, rest
