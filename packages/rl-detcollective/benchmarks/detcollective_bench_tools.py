"""Timing contestants that take turns. Each keeps its best round."""

import time
import timeit

import torch
import torch.distributed as dist


def seconds_of(contestant, device):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    contestant()
    synchronize()
    return time.perf_counter() - start


def best_times(contestants, device, rounds):
    times = [[seconds_of(contestant, device) for contestant in contestants] for _ in range(rounds)]
    return [min(own) for own in zip(*times, strict=True)]


def best_times_of_ranks(contestants, rounds, repeats=1):
    """On CPU ranks, which start together. A round counts for the slowest of them."""
    times = torch.empty(rounds, len(contestants))
    for turn in range(rounds):
        for index, contestant in enumerate(contestants):
            dist.barrier()
            times[turn, index] = timeit.timeit(contestant, number=repeats) / repeats
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.amin(0).tolist()
