"""The built-in algorithms, a file each. They use only public names, so any can start your own.

The settings load these files to learn what they need. So they leave torch to be imported when an
update runs, and a mistake in a flag is still reported at once.
"""

from rl_megatron.algorithms.distill import Distill
from rl_megatron.algorithms.dpo import DPO
from rl_megatron.algorithms.kto import KTO
from rl_megatron.algorithms.ppo import PPO
from rl_megatron.algorithms.reward_model import RewardModel
from rl_megatron.algorithms.sft import SFT

__all__ = ["DPO", "KTO", "PPO", "SFT", "Distill", "RewardModel"]
