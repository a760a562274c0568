"""Rotary angles from each token's position, so that any packing and CP layout works."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rl_megatron._families.hf_config import rope_tables
from rl_megatron._families.spec import ModelSpec


class Rotary:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._tables = {}
        for kind, rope in rope_tables(spec.hf).items():
            if rope["rope_type"] == "default":
                exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
                frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
            else:
                frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](
                    spec.hf, layer_type=kind
                )
            self._tables[kind] = frequencies.to(device), scale
        self._kinds = [None] * spec.layers if None in self._tables else spec.hf.layer_types
        self._unrotated = spec.options.unrotated_layers

    def __call__(self, positions: Tensor) -> list[Tensor | None]:
        """For each layer, the cosines and then the sines, as float32 `[tokens, head_dim]`."""
        found = {}
        for kind, (frequencies, scale) in self._tables.items():
            angles = positions[:, None].float() * frequencies
            found[kind] = torch.cat([angles.cos(), angles.sin()], -1).mul_(scale)
        return [None if at in self._unrotated else found[x] for at, x in enumerate(self._kinds)]
