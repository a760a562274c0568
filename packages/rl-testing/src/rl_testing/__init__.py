"""Multi-rank PyTorch tests on a laptop."""

from rl_testing._launch import RankError, run_ranks

__all__ = ["RankError", "run_ranks"]
