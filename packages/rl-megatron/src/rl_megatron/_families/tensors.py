"""Where each weight that a block declares lies in the model's files, and its LoRA factors.

Our tensors are never fused, and hold all of a layer's experts. A file may stack the queries, keys
and values in one tensor, and may have one tensor for each expert.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.declarations import Sharding, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

Box = tuple[slice, ...]

# How ranks share out an adapter's A and B, so that they fit around a matrix with this sharding.
_FACTOR_SHARDINGS: dict[Sharding, tuple[Sharding, Sharding]] = {
    "replicated": ("replicated", "replicated"),
    "column": ("replicated", "column"),
    "row": ("row", "replicated"),
    "expert": ("expert", "expert"),
}


@dataclass(frozen=True)
class TensorSpec:
    """A declared weight with its place. One that no file holds, such as an adapter's, has none."""

    name: str  # in checkpoints: its stored name, where it is one stored tensor and all of it
    weight: WeightSpec
    stored: tuple[str, ...] = ()  # one name, or one for each expert
    stored_shape: tuple[int, ...] = ()
    first_row: int = 0  # in the stored tensor, or in each expert's matrix
    is_stored_by_expert: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def stored_size(self) -> int:
        return len(self.stored) * math.prod(self.stored_shape)

    @property
    def loaded_name(self) -> str:
        return (self.weight.loaded_name or self.weight.name).replace("{expert}", "*")

    @property
    def module(self) -> str | None:
        """What `transformers` and `peft` call the projection, if LoRA may target it."""
        return None if self.weight.lora == "never" else self.loaded_name.removesuffix(".weight")

    def read(self, source: Callable[[str, Box], "Tensor"], box: Box | None = None) -> "Tensor":
        """A box of it, or all. `source` gives a box of the stored tensor of some name."""
        import torch

        sides = list(box or (slice(0, size) for size in self.shape))
        dim = self.weight.row_dim
        sides[dim] = slice(self.first_row + sides[dim].start, self.first_row + sides[dim].stop)
        if self.weight.is_transposed:
            sides[-2:] = sides[-1], sides[-2]
        if self.is_stored_by_expert:
            values = torch.stack([source(x, tuple(sides[1:])) for x in self.stored[sides[0]]])
        else:
            values = source(self.stored[0], tuple(sides))
        return values.mT if self.weight.is_transposed else values


class ModuleAdapter(NamedTuple):
    rank: int
    scale: float


@dataclass(frozen=True)
class AdapterSpec:
    """A module's output gains `scale * B @ A @ x`. Each part of a fused one has its rows of B.

    Attributes:
        rank, alpha, is_rank_stabilized, patterns: As PEFT's config has them.
        modules: The adapted ones, each with what those settings come to for it.
        file: The factors to start from.
    """

    rank: int
    alpha: float
    modules: Mapping[str | None, ModuleAdapter]
    is_rank_stabilized: bool = False
    patterns: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    file: Path | None = None

    def factors(self, tensor: TensorSpec) -> tuple[TensorSpec, ...]:
        """A and B, or nothing if the tensor has no adapter."""
        if tensor.module not in self.modules:
            return ()
        rank = self.modules[tensor.module].rank
        *experts, rows, columns = tensor.shape
        names = f"{tensor.module}.lora_A", f"{tensor.name}.lora_B"
        shapes = (*experts, rank, columns), (*experts, rows, rank)
        each = zip(names, shapes, _FACTOR_SHARDINGS[tensor.weight.sharding], strict=True)
        wide = tensor.weight.float32  # the factors take the same input as the matrix
        return tuple(TensorSpec(x[0], WeightSpec(*x, kind="matrix", float32=wide)) for x in each)


def place_weights(weights: Sequence[WeightSpec], as_loaded: bool) -> dict[WeightSpec, TensorSpec]:
    """Their places under the stored names, or under those of `transformers`' model in memory."""
    by_name: dict[str, list[WeightSpec]] = defaultdict(list)
    for weight in weights:
        by_name[(as_loaded and weight.loaded_name) or weight.name].append(weight)
    placed = {}
    for template, parts in by_name.items():
        if len({weight.part for weight in parts}) < len(parts):
            raise InputError(f"the family declares {template} twice, and not in one Stack")
        name = template.replace("{expert}", "*")
        shape, dim = list(parts[0].shape), parts[0].row_dim
        shape[dim] = sum(weight.shape[dim] for weight in parts)
        if parts[0].is_transposed:
            shape[-2:] = shape[-1], shape[-2]
        stored: tuple[str, ...] = (name,)
        if by_expert := "{expert}" in template:
            stored = tuple(template.replace("{expert}", str(at)) for at in range(shape.pop(0)))
        row = 0
        for weight in parts:
            own = f"{name}.{weight.part}" if len(parts) > 1 else name
            placed[weight] = TensorSpec(own, weight, stored, tuple(shape), row, by_expert)
            row += weight.shape[dim]
    return {weight: placed[weight] for weight in weights}
