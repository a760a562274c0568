"""Ranks that start with the CPU kernels loaded, which would take each of them over a second."""

import functools

import rl_testing

KERNELS = ("rl_ppo_fused._log_probs.cpu", "rl_ppo_fused._sampling.cpu")
run_ranks = functools.partial(rl_testing.run_ranks, preload=KERNELS)
