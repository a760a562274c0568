"""A helper module beside the tests, which ranks must be able to import."""

import torch
import torch.distributed as dist

calls = []


def sum_of_ranks(group=None):
    x = torch.tensor(float(dist.get_rank()))
    dist.all_reduce(x, group=group)
    return x.item()


def reported_cp():
    from megatron.core import mpu

    return mpu.get_context_parallel_world_size(), mpu.get_context_parallel_rank()
