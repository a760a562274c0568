"""The recurrent layers' states while decoding. A slot holds one sequence's, in all layers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rl_attention import StateStep, state_shape
from rl_megatron._families.blocks.declarations import RecurrentState


class LayerStates(NamedTuple):
    tails: Tensor  # the convolution's last inputs
    matrices: Tensor


class StepStates(NamedTuple):
    """What `Row.recurrence` is in a step of the sampler."""

    step: StateStep
    layers: dict[RecurrentState, LayerStates]


class StateCache:
    """Which sequence has which slot is the caller's to decide. A slot needs no clearing."""

    def __init__(
        self, states: Sequence[RecurrentState], slots: int, tp: int, device: torch.device
    ) -> None:
        def empty(shape: tuple[int, ...]) -> Tensor:
            return torch.empty(slots, *shape, dtype=torch.float32, device=device)

        self.layers = {state: LayerStates(*map(empty, _shapes(state, tp))) for state in states}

    def at(self, step: StateStep) -> StepStates:
        return StepStates(step, self.layers)


def slot_bytes(states: Sequence[RecurrentState], tp: int) -> int:
    """What a slot takes on one TP rank."""
    return 4 * sum(math.prod(shape) for state in states for shape in _shapes(state, tp))


def _shapes(state: RecurrentState, tp: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    tails = state.conv_size - 1, state.groups // tp, sum(state.group_widths)
    return tails, state_shape(state.heads // tp, state.key_dim, state.value_dim)
