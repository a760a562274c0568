"""Rotary angles from each token's position, so that any packing and CP layout works."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rl_megatron._families.spec import ModelSpec


class Rotary:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        rope, self._scale = spec.hf.rope_parameters, 1.0
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
            frequencies = 1.0 / rope["rope_theta"] ** exponents
        else:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](spec.hf)
        self._frequencies = frequencies.to(device)

    def __call__(self, positions: Tensor) -> Tensor:
        """Each position's cosines and then its sines, as float32 `[tokens, head_dim]`."""
        angles = positions[:, None].float() * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], -1).mul_(self._scale)
