"""Linear layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import LoraUse, Sharding, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops


class Linear(Block):
    """A matrix, stored as `[outputs, inputs]`: `Linear("mlp.up.weight", 64, 256, "column")`.

    Args:
        bias: The stored name of its bias, if it has one.
        experts: With "expert" sharding, how many such matrices there are.
        loaded_name, lora, is_transposed: As in `WeightSpec`.
    """

    def __init__(
        self,
        name: str,
        inputs: int,
        outputs: int,
        sharding: Sharding,
        *,
        bias: str | None = None,
        experts: int = 0,
        loaded_name: str | None = None,
        lora: LoraUse = "default",
        is_transposed: bool = False,
    ) -> None:
        is_expert = sharding == "expert"
        self.sharding = sharding
        self.inputs = inputs
        self.outputs = [outputs]
        self.groups: int | None = None
        weight = WeightSpec(
            name,
            (experts, outputs, inputs) if is_expert else (outputs, inputs),
            sharding,
            loaded_name=loaded_name,
            kind="matrix",
            lora=lora,
            is_bare=is_expert,
            is_transposed=is_transposed,
        )
        self.weights = [weight]
        # A "row" layer adds its bias once the ranks' products have been summed.
        bias_sharding: Sharding = "replicated" if sharding == "row" else sharding
        self.biases = [WeightSpec(bias, weight.shape[:-1], bias_sharding)] if bias else []

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.linear(self, x)

    def flops(self) -> int:
        return 2 * self.inputs * sum(self.outputs)

    def activations(self, tp: int) -> int:
        """Its input. Whatever comes between two linear layers usually keeps as much again."""
        return self.inputs + sum(self.outputs) * (self.sharding == "column")


class Stack(Linear):
    """Linear layers of one input, in one product: `Stack({"gate": gate, "up": up})`.

    Parts with the same name lie one after the other in that stored tensor. `Ops.unstack` takes
    the output apart.

    Args:
        groups: Needed where the parts differ in size. Their rows are then interleaved in at least
            this many groups, such as the key-value heads.
    """

    def __init__(self, parts: Mapping[str, Linear], groups: int | None = None) -> None:
        kinds = {(x.sharding, x.inputs, len(x.biases)) for x in parts.values()}
        self.outputs = [size for part in parts.values() for size in part.outputs]
        (self.sharding, self.inputs, _), *others = kinds
        if others or self.sharding == "row" or (groups is None and len(set(self.outputs)) > 1):
            raise InputError(
                f"{', '.join(parts)} cannot be stacked: they need the same inputs and sharding "
                '(not "row"), all or none a bias, and equal outputs or a number of groups'
            )
        self.groups = groups
        self.weights = []
        self.biases = []
        for label, part in parts.items():
            self.weights += [dataclasses.replace(x, part=label) for x in part.weights]
            self.biases += [dataclasses.replace(x, part=f"{label}_bias") for x in part.biases]
