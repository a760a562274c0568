"""A fingerprint of the trained weights, which exact runs log so that `diff` can compare them."""

from collections.abc import Iterable

import torch

from rl_megatron._dist.agree import from_all
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._model import kernels

_BITS = 48  # so that the number survives as a float, in any reader of JSON


def weights_digest(networks: Iterable[TrainedNetwork]) -> int:
    """A sum of hashes of each master weight's bits. Integers add alike in any order or layout."""
    sums = []
    for network in networks:
        for shard in network.optimizer.shards:
            weight = shard.weight
            if weight.is_counted_here(network.ranks) and weight.owned.stop > weight.owned.start:
                sums.append(kernels.hashes(shard.master).sum())
    return sum(from_all(int(torch.stack(sums).sum()) if sums else 0)) % (1 << _BITS)
