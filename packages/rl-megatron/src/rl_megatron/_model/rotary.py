"""Rotary angles from each token's position, so that any packing and CP layout works."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rl_megatron._families.spec import ModelSpec


class Rotary:
    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
        rope, self._dtype, self._scale = spec.hf.rope_parameters, dtype, 1.0
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
            frequencies = 1.0 / rope["rope_theta"] ** exponents
        else:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](spec.hf)
        self._frequencies = frequencies.to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The `cos` and `sin` of a `Row`."""
        angles = positions[:, None, None].float() * self._frequencies
        cos, sin = ((x * self._scale).to(self._dtype) for x in (angles.cos(), angles.sin()))
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
