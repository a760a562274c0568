"""Bringing samples' kept ids and routing from the ranks that hold them."""

from collections.abc import Sequence
from dataclasses import replace

import torch.distributed as dist

from rl_megatron._data.rank_local import local_values, owner_rank
from rl_megatron._data.sample import Sample
from rl_megatron._dist.large_values import to_each


def fetched(samples: list[Sample], wanted: Sequence[int]) -> list[Sample]:
    """The samples, of which the wanted have their large fields. Every rank names its own."""
    holders = list(map(owner_rank, samples))
    if all(rank is None for rank in holders):
        return samples
    asking: list[list[int]] = [[] for _ in range(dist.get_world_size())]
    for index in wanted:
        if (rank := holders[index]) is not None:
            asking[rank].append(index)
    answers = [{at: local_values(samples[at]) for at in asked} for asked in to_each(asking)]
    whole = samples.copy()
    for some in to_each(answers):
        for index, fields in some.items():
            whole[index] = replace(samples[index], **fields)
    return whole
