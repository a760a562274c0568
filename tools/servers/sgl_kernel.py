# It runs in the server's own environment.
# mypy: ignore-errors
"""Stands in for SGLang's compiled kernels, so that it takes its own plain-torch paths."""

from types import SimpleNamespace

import torch


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return missing


def seeded_noise(seeds, positions, columns):
    """Uniform 32-bit numbers fixed by seed and position, though not the real kernel's numbers."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=False)
    generators = (torch.Generator().manual_seed(hash(key)) for key in keys)
    return torch.stack([torch.randint(2**32, columns.shape, generator=g) for g in generators])


torch.ops.sgl_kernel.murmur_hash32_cpu = SimpleNamespace(default=seeded_noise)
# The buffer of routed experts is pinned for a GPU even where there is none.
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0)


def unpinned(make):
    return lambda *args, pin_memory=False, **options: make(*args, **options)


# So are the tables of its LoRA layers.
torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
torch.Tensor.pin_memory = lambda self, *_, **__: self
# It waits for the GPU when it gives up its memory.
torch.cuda.synchronize = lambda *_: None
