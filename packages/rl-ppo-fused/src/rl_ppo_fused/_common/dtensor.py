"""Reads tensor parallelism from a weight that is a `DTensor`."""

import sys
from typing import Any, NamedTuple

from torch import Tensor

from .group import Group, rank_in, size_of


class WeightShard(NamedTuple):
    """This rank's part of the output layer, as plain tensors."""

    weight: Tensor
    bias: Tensor | None
    local_vocab: int  # the rows of the first rank; later ones may have fewer
    whole_vocab: int | None  # known only for a DTensor


def is_dtensor(value: object) -> bool:
    # Importing the module takes a second, and whoever holds a DTensor has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def whole(value: Any) -> Any:
    """A DTensor as the plain tensor that it stands for, and anything else as it is."""
    return value.full_tensor() if is_dtensor(value) else value


def group_of(weight: Any, group: Group) -> Group:
    """The group over which the vocabulary is sharded."""
    if not is_dtensor(weight):
        return group
    sharded = [i for i, place in enumerate(weight.placements) if not place.is_replicate()]
    if len(sharded) > 1 or (sharded and not _is_plain_row_shard(weight.placements[sharded[0]])):
        raise ValueError(
            "a DTensor weight must be Shard(0) on one dimension of its mesh and replicated on the "
            f"others, not {weight.placements}; for a weight that FSDP has sharded, use "
            "model_log_probs"
        )
    own = weight.device_mesh.get_group(sharded[0]) if sharded else None
    if group is not None and group is not own:
        raise ValueError("a DTensor weight brings its own group, so pass no other")
    return own


def shard_of(weight: Any, bias: Any, group: Group) -> WeightShard:
    """This rank's rows of a weight matrix and its bias, whether or not they are DTensors."""
    if not is_dtensor(weight):
        return WeightShard(weight, whole(bias), weight.shape[0], None)
    vocab = weight.shape[0]
    local_vocab = -(-vocab // size_of(group))
    if bias is not None:
        if not is_dtensor(bias):
            raise TypeError("weight is a DTensor, so bias must be one too")
        bias = bias.redistribute(weight.device_mesh, weight.placements).to_local()
    return WeightShard(weight.to_local(), bias, local_vocab, vocab)


def own_columns(mask: Any, shard: WeightShard, group: Group) -> Any:
    """With a DTensor weight, a dense mask may cover the whole vocabulary."""
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] == shard.whole_vocab:
        first = rank_in(group) * shard.local_vocab
        return mask[:, first : first + shard.local_vocab]
    return mask


def _is_plain_row_shard(placement: Any) -> bool:
    return placement.is_shard(0) and getattr(placement, "split_factor", 1) == 1
