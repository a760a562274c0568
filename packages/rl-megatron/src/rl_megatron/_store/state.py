"""A network's master weights and moments, as chunks of Hugging Face's tensors.

A chunk is stored under `<network>.<state>.<Hugging Face name>`, so nothing in a checkpoint depends
on the layout but the cuts.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from rl_megatron._dist.agree import merge_disjoint
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._learner.optimizer import STATE, Shard
from rl_megatron._model.gather import whole_tensors
from rl_megatron._store.shards import Chunk, ShardReader


def state_chunks(networks: Mapping[str, TrainedNetwork], copy: bool) -> Iterator[tuple[str, Chunk]]:
    """The chunks that this rank is to write. All ranks read to the end.

    With `copy` they are on the host, and training may go on. Without, they are views of the state.
    """
    for name, network in networks.items():
        for number, shard in enumerate(network.optimizer.shards):
            if not shard.weight.is_counted_here(network.ranks):
                continue
            replicas = shard.weight.replicas
            for turn, state in enumerate(STATE, number * len(STATE)):
                local = _local_state(network, shard, state)
                if turn % replicas.size() != replicas.rank():
                    continue  # replicas share the writing
                for piece in shard.weight.pieces:
                    if all(piece.shape):
                        values = piece.read(local)
                        # A sharded state was gathered into a new tensor, which must leave the GPU.
                        if copy or network.optimizer.is_sharded:
                            values = values.to("cpu", copy=True)
                        offsets = [side.start for side in piece.box]
                        yield f"{name}.{state}.{piece.name}", Chunk(offsets, values)


class HostState:
    """A copy of this rank's state, to load into other networks of the same layout."""

    def __init__(self, networks: Mapping[str, TrainedNetwork]) -> None:
        self._values: dict[str, Tensor] = {}
        for name, network in networks.items():
            for shard, state in itertools.product(network.optimizer.shards, STATE):
                local = _local_state(network, shard, state).to("cpu", copy=True)
                for piece in shard.weight.pieces:
                    self._values[f"{name}.{state}.{piece.name}"] = piece.read(local)

    def read(self, key: str, box: Sequence[slice]) -> Tensor:
        return self._values[key]


def load_state(stored: ShardReader | HostState, networks: Mapping[str, TrainedNetwork]) -> None:
    """Fill this rank's weights and optimizers. It needs no other rank."""
    for name, network in networks.items():
        network.vision.weights_changed()
        for shard in network.optimizer.shards:
            # Every replica needs all its weights, but only its own part of the moments.
            for state in STATE if len(shard.master) else ("master",):
                local = torch.zeros(shard.weight.param.shape, dtype=torch.float32)
                for piece in shard.weight.pieces:
                    piece.write(local, stored.read(f"{name}.{state}.{piece.name}", piece.box))
                getattr(shard, state).copy_(local.view(-1)[shard.span])
                if state == "master":
                    shard.weight.param.detach().copy_(local)


def whole_state(network: TrainedNetwork, state: str) -> Iterator[tuple[str, Tensor]]:
    """One of `STATE` as whole tensors, on every rank, under Hugging Face's names."""
    shards = {shard.weight.param: shard for shard in network.optimizer.shards}
    return whole_tensors(
        network.weights,
        network.ranks,
        torch.float32,
        lambda weight: _local_state(network, shards[weight.param], state),
    )


def _local_state(network: TrainedNetwork, shard: Shard, state: str) -> Tensor:
    """One of `STATE` in the shape of its parameter. The replicas call this together."""
    param = shard.weight.param
    held = getattr(shard, state)
    if not network.optimizer.is_sharded:
        return held.view(param.shape)
    whole = held.new_zeros(param.numel())
    whole[shard.span] = held
    return merge_disjoint(whole, shard.weight.replicas).view(param.shape)
