"""A logger that says which instruction set the ranks really use."""

import torch
from numba.core.registry import cpu_target


class Processor:
    def __init__(self, config):
        _, name, _ = cpu_target.target_context.codegen().magic_tuple()
        capability = torch.backends.cpu.get_cpu_capability()
        print(f"instruction set: kernels for {name}, torch at {capability}", flush=True)

    def log(self, metrics, episodes):
        pass
