# Generated from kernel_runtime/__init__.py by `make runtime`. Do not edit.
"""What the CPU kernels are built on: a compile cache, torch's threads and explicit vectors.

Each package must install alone, so it carries a copy of the modules that it uses. rl-megatron uses
rl-ppo-fused's copy: if a name that it imports changes, move its bounds on that package.

This file imports nothing, because numba is slow to import and many programs never need it.
"""
