"""Zigzag context parallelism on CPU ranks: its balance, and what exact mode costs.

Each rank has one thread, and is timed by that thread's CPU time, so that ranks may share cores.
"""

import time
from itertools import accumulate

import torch
import torch.distributed as dist
from bench_attention import log_normal, operands, training_step
from torch.utils.flop_counter import FlopCounterMode

from rl_attention import Packing, attention
from rl_testing import run_ranks

CHUNK = 256
ROUNDS = 5


def zigzag(lengths: list[int], unit: int) -> Packing:
    size, rank = dist.get_world_size(), dist.get_rank()
    held = []
    for length in lengths:
        units = -(-length // unit)
        edges = [min(length, units * piece // (2 * size) * unit) for piece in range(2 * size + 1)]
        pieces = rank, 2 * size - 1 - rank
        held.append(torch.cat([torch.arange(edges[i], edges[i + 1]) for i in pieces]))
    bounds = [0, *accumulate(map(len, held))]
    return Packing(bounds, positions=torch.cat(held), group=dist.group.WORLD)


def time_rank(lengths: list[int], unit: int, chunks: list[int | None]) -> list[float]:
    packing = zigzag(lengths, unit)
    tensors = [x.cpu() for x in operands(packing.tokens, torch.float32)]
    steps = [
        training_step(lambda *qkv, c=chunk: attention(*qkv, packing, exact_chunk=c), tensors)
        for chunk in chunks
    ]
    best = [float("inf")] * len(steps)
    for _ in range(ROUNDS):
        for index, step in enumerate(steps):
            start = time.thread_time()
            step()
            best[index] = min(best[index], time.thread_time() - start)
    return best


def count_scores(lengths: list[int]) -> int:
    """How many scores this rank's forward pass asks of the kernel."""
    from torch import ops, zeros  # cloudpickle cannot send a function that names `torch.ops`

    packing = zigzag(lengths, 1)
    kernel = ops.aten._scaled_dot_product_flash_attention_for_cpu
    formula = {kernel: lambda q, k, *args, **kwargs: q[0] * q[1] * q[2] * k[2]}
    with FlopCounterMode(display=False, custom_mapping=formula) as counter:
        attention(*zeros(3, packing.tokens, 1, 4), packing)
    return counter.get_total_flops()


def main() -> None:
    print("32 log-normal lengths: the busiest rank over the mean")
    lengths = log_normal(32)
    for size in (2, 3, 4):
        scores = torch.tensor(run_ranks(count_scores, size, args=[lengths])).double()
        seconds = torch.tensor(run_ranks(time_rank, size, args=[lengths, 1, [None]]))
        work, took = (x.max() / x.mean() for x in (scores, seconds))
        print(f"  CP {size}: {work:.2f}x the scores, {took:.2f}x the time")
    print(f"4 samples of 1000: exact_chunk={CHUNK} over the default, summed over the ranks")
    for size in (1, 2, 4):
        times = run_ranks(time_rank, size, args=[[1000] * 4, CHUNK, [None, CHUNK]])
        default, exact = torch.tensor(times).sum(0)
        print(f"  CP {size}: {exact / default:.2f}x of {default * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
