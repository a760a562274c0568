"""A model's tensors as we hold them, and where each lies in its files.

Ours are never fused, and hold all of a layer's experts. A file may stack the queries, keys and
values in one tensor, and may have one tensor for each expert.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROJECTIONS = (
    *("query", "key", "value", "attention_output"),
    *("gate", "up", "down", "expert_gate", "expert_up", "expert_down"),
)
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class TensorSpec:
    name: str  # in checkpoints: its stored name, where it is one stored tensor and all of it
    shape: tuple[int, ...]
    stored: tuple[str, ...] = ()  # one name, or one for each expert
    stored_shape: tuple[int, ...] = ()
    first_row: int = 0  # in the stored tensor, or in each expert's matrix
    module: str | None = None  # of a projection: what `transformers` and `peft` call it

    @property
    def row_dim(self) -> int:
        return max(0, len(self.shape) - 2)

    @property
    def stored_size(self) -> int:
        return len(self.stored) * math.prod(self.stored_shape)

    @property
    def is_stored_by_expert(self) -> bool:
        return len(self.stored_shape) < len(self.shape)


@dataclass(frozen=True)
class AdapterSpec:
    """A module's output gains `scale * B @ A @ x`. Each part of a fused one has its rows of B."""

    rank: int
    alpha: float
    modules: frozenset[str]
    is_rank_stabilized: bool = False
    file: Path | None = None  # to start from

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.is_rank_stabilized else self.rank)

    def factors(self, tensor: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
        *experts, rows, columns = tensor.shape
        return (
            TensorSpec(f"{tensor.module}.lora_A", (*experts, self.rank, columns)),
            TensorSpec(f"{tensor.name}.lora_B", (*experts, rows, self.rank)),
        )


def describe_tensors(spec: Any) -> dict[tuple[str, int | None], TensorSpec]:
    table = (spec.vocab_size, spec.width)
    outer = {"embedding": table, "final_norm": table[1:]} | ({} if spec.tied else {"output": table})
    found = dict(_describe(spec, outer, None))
    for layer in range(spec.layers):
        found |= _describe(spec, _layer_shapes(spec, layer), layer)
    return found


def _layer_shapes(spec: Any, layer: int) -> Shapes:
    width, query, key = spec.width, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    shapes: Shapes = {"query": (query, width), "key": (key, width), "value": (key, width)}
    shapes["attention_output"] = (width, query)
    if layer in spec.expert_layers:
        inward, outward = (spec.expert_width, width), (width, spec.expert_width)
        shapes["router"] = (spec.experts, width)
        for part, shape in (("gate", inward), ("up", inward), ("down", outward)):
            shapes[f"expert_{part}"] = (spec.experts, *shape)
    else:
        inward = (spec.mlp_width, width)
        shapes |= {"gate": inward, "up": inward, "down": (width, spec.mlp_width)}
    shapes |= {f"{part}_bias": shape[:1] for part, shape in shapes.items()}
    for part in ("attention", "after_attention", "mlp", "after_mlp"):
        shapes[f"{part}_norm"] = (width,)
    for part, whole in (("query_norm", query), ("key_norm", key)):
        shapes[part] = (whole if spec.options.norm_all_heads else spec.head_dim,)
    return {part: shape for part, shape in shapes.items() if part in spec.names}


def _describe(
    spec: Any, shapes: Shapes, layer: int | None
) -> Iterator[tuple[tuple[str, int | None], TensorSpec]]:
    for part, shape in shapes.items():
        template, dim = spec.names[part], max(0, len(shape) - 2)
        fused = [other for other in shapes if spec.names[other] == template]
        rows = [shapes[other][dim] for other in fused]
        stored_shape = (*shape[:dim], sum(rows), *shape[dim + 1 :])
        name = template.format(layer=layer, expert="*")
        stored: tuple[str, ...] = (name,)
        if "{expert}" in template:
            stored = tuple(template.format(layer=layer, expert=at) for at in range(spec.experts))
            stored_shape = stored_shape[1:]
        module = spec.loaded_names[part].format(layer=layer, expert="*").removesuffix(".weight")
        tensor = TensorSpec(
            name=f"{name}.{part}" if len(fused) > 1 else name,
            shape=shape,
            stored=stored,
            stored_shape=stored_shape,
            first_row=sum(rows[: fused.index(part)]),
            module=module if part in PROJECTIONS else None,
        )
        yield (part, layer), tensor
