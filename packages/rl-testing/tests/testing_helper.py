"""A helper module beside the tests, which ranks must be able to import."""

import torch
import torch.distributed as dist

calls = []


def sum_of_ranks(group=None):
    x = torch.tensor(float(dist.get_rank()))
    dist.all_reduce(x, group=group)
    return x.item()
