"""Whole tensors from the ranks' parts. Every rank takes part, and reads to the end."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rl_detcollective import grouped_matmul
from rl_megatron._dist.agree import from_all
from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.blocks.model import STORED_HEAD
from rl_megatron._families.generic import GenericModel
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tensors import TensorSpec
from rl_megatron._model.weights import Weight


def whole_tensors(
    weights: Sequence[Weight], ranks: Ranks, dtype: torch.dtype, local: Callable[[Weight], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Our tensors in the order of their names, assembled from `local(weight)` of their holders."""
    held = {
        piece.name: (weight, piece)
        for weight in weights
        if weight.is_counted_here(ranks)
        for piece in weight.pieces
    }
    # A pipeline stage knows only its own tensors.
    own = {
        (name, piece.tensor.shape, weight.sharding, piece.tensor.weight.is_always_float32)
        for name, (weight, piece) in held.items()
    }
    for name, shape, sharding, is_wide in sorted(set().union(*from_all(own))):
        whole = torch.zeros(shape, dtype=torch.float32 if is_wide else dtype, device=ranks.device)
        if name in held:
            weight, piece = held[name]
            whole[piece.box] = piece.read(local(weight))
        for group in (ranks.ep if sharding == "expert" else ranks.tp, ranks.pp):
            if group.size() > 1:  # adding bytes to zeros keeps every bit
                dist.all_reduce(whole.view(torch.uint8), group=group)
        yield name, whole


def added_tensors(weights: Sequence[Weight], ranks: Ranks) -> dict[str, Tensor]:
    """Those that are not in the model's files: an adapter, and a head of values."""
    added = [weight for weight in weights if not weight.pieces[0].tensor.stored]
    return dict(whole_tensors(added, ranks, _dtype(weights), lambda weight: weight.param))


def export_dtype(weights: Sequence[Weight], spec: ModelSpec) -> torch.dtype:
    """With LoRA, float32: in bfloat16 most of what an adapter adds to a weight rounds away."""
    return torch.float32 if spec.adapter else _dtype(weights)


def stored_tensors(
    weights: Sequence[Weight], spec: ModelSpec, ranks: Ranks
) -> Iterator[tuple[str, Tensor]]:
    """The tensors as the model's files have them, with any adapter merged in."""
    tensors = _declared_tensors(weights, spec, ranks)
    if isinstance(spec.model, GenericModel):
        on_host = {name: tensor.cpu() for name, tensor in tensors}
        stored = spec.model.as_stored(on_host, spec.files)
        tensors = ((name, tensor.to(ranks.device)) for name, tensor in stored.items())
    yield from tensors


def _declared_tensors(
    weights: Sequence[Weight], spec: ModelSpec, ranks: Ranks
) -> Iterator[tuple[str, Tensor]]:
    added = added_tensors(weights, ranks)
    specs = {tensor.name: tensor for tensor in spec.tensors.values()}
    own = [weight for weight in weights if weight.pieces[0].tensor.stored]
    fused: dict[int, Tensor] = {}  # parts of one tensor, which come one after the other
    for name, values in whole_tensors(own, ranks, export_dtype(weights, spec), Weight.values):
        tensor = specs[name]
        fused[tensor.first_row] = _merged(values, tensor, spec, added)
        # A stored tensor is given out once its last part has come, so only one is held at a time.
        if sum(map(Tensor.numel, fused.values())) == tensor.stored_size:
            parts = [fused.pop(row) for row in sorted(fused)]
            whole = torch.cat(parts, tensor.weight.row_dim) if len(parts) > 1 else parts[0]
            whole = whole.mT.contiguous() if tensor.weight.is_transposed else whole
            each = map(torch.clone, whole) if tensor.is_stored_by_expert else [whole]
            yield from zip(tensor.stored, each, strict=True)
    dtype = export_dtype(weights, spec)
    yield from ((name, values.to(dtype)) for name, values in added.items() if name in STORED_HEAD)


def _dtype(weights: Sequence[Weight]) -> torch.dtype:
    """The network's. Constants and a few weights are float32 in any."""
    return next(x.param.dtype for x in weights if not x.pieces[0].tensor.weight.is_always_float32)


def _merged(
    values: Tensor, tensor: TensorSpec, spec: ModelSpec, added: dict[str, Tensor]
) -> Tensor:
    # A frozen network leaves out an adapter that is still new.
    factors = [added[factor.name] for factor in spec.factors(tensor) if factor.name in added]
    if spec.adapter is None or not factors:
        return values
    a, b = factors
    a = a.view(-1, *a.shape[-2:])  # a plain matrix is one expert
    bounds = torch.arange(len(a) + 1, device=a.device) * b.shape[-2]
    change = grouped_matmul(b.flatten(0, -2), a, bounds).view(values.shape)
    return change.mul_(spec.adapter.modules[tensor.module].scale).add_(values)
