"""Multi-rank PyTorch tests on a laptop. Importing this package does not import torch."""

from rl_testing._failures import RankError
from rl_testing._invariance import assert_invariant
from rl_testing._launch import run_layout, run_ranks
from rl_testing._layout import Layout, Rank, layout_grid
from rl_testing._stand_in import megatron_stand_in

__all__ = [
    "Layout",
    "Rank",
    "RankError",
    "assert_invariant",
    "layout_grid",
    "megatron_stand_in",
    "run_layout",
    "run_ranks",
]
