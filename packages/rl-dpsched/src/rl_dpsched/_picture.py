"""Ranks against time. Needs the `plot` extra."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from rl_dpsched._plan import Plan
from rl_dpsched._waste import micro_batch_costs

_BUSY = ("#2a6fb0", "#8db8e0")
_IDLE = "#f0a04b"


def draw(plans: Sequence[Plan]) -> Figure:
    """One panel for each plan's first step: a row a rank, and a box a micro-batch."""
    columns = min(3, len(plans))
    rows = -(-len(plans) // columns)
    figure = Figure(figsize=(max(7, 4.6 * columns), 0.8 + 2.8 * rows), layout="constrained")
    for number, plan in enumerate(plans, 1):
        layout = plan.layout
        step = plan.steps[0]
        mean = sum(step.rank_costs) / layout.dp
        finish = max(step.rank_costs) / mean
        boxes = []
        colours = []
        for rank, costs in enumerate(micro_batch_costs(plan, step)):
            edges = [0.0, *accumulate(cost / mean for cost in costs), finish]
            top, bottom = rank - 0.42, rank + 0.42
            for start, end in pairwise(edges):
                boxes.append([(start, top), (end, top), (end, bottom), (start, bottom)])
            colours += [*(_BUSY[i % 2] for i in range(len(costs))), _IDLE]
        axes = figure.add_subplot(rows, columns, number)
        axes.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0))
        axes.set(xlim=(0, finish * 1.02), ylim=(layout.dp - 0.5, -0.5), ylabel="DP rank")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(
            f"DP {layout.dp}, CP {layout.cp}, TP {layout.tp}, "
            f"{layout.max_tokens_per_gpu:,} tokens: {1 - 1 / finish:.1%} idle",
            fontsize=10,
        )
    figure.supxlabel("time in the first step (1 = every rank equally busy)", fontsize=10)
    labels = {_BUSY[0]: "micro-batch", _BUSY[1]: "next micro-batch", _IDLE: "waiting"}
    handles = [Patch(color=colour, label=label) for colour, label in labels.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    return figure
