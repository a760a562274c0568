"""Imported once by the fork server, so that each rank starts with the slow work done."""

import importlib

import torch

import rl_ppo_fused
from rl_detcollective import ExactSum
from rl_megatron._dist.quiet import quiet_libraries

quiet_libraries()
importlib.import_module("rl_megatron._run.loop")
# These load the numba kernels. They are too small to start threads, which a fork would lose.
rl_ppo_fused.log_probs(torch.zeros(1, 1), torch.zeros(1, dtype=torch.int64))
rl_ppo_fused.gae(torch.zeros(1), torch.zeros(1), [1])
ExactSum(1).add(torch.zeros(1)).value()
