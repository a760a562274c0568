"""Balanced plans from rollouts to steps, data-parallel ranks and micro-batches."""

from rl_dpsched._cost import CostModel
from rl_dpsched._forest import Forest
from rl_dpsched._layout import Layout
from rl_dpsched._plan import Plan, Step
from rl_dpsched._planner import plan
from rl_dpsched._rollouts import LeftoverWarning
from rl_dpsched._sampler import BatchSampler
from rl_dpsched._trees import PrefixTrees

__all__ = [
    "BatchSampler",
    "CostModel",
    "Forest",
    "Layout",
    "LeftoverWarning",
    "Plan",
    "PrefixTrees",
    "Step",
    "plan",
]
