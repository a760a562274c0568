"""Zigzag context parallelism on CPU ranks: its balance, and what exact mode costs.

Each rank has one thread, and is timed by that thread's CPU time, so that ranks may share cores.
"""

import argparse
import time
from itertools import accumulate

import torch
import torch.distributed as dist
from attention_bench_tools import Setting, log_normal, training_step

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
    tensors = Setting().operands(packing.tokens)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    quick = parser.parse_args().quick
    sizes, lengths = ([2], log_normal(2, 3.0)) if quick else ([2, 4], log_normal(16))
    # Compiled here, so that the ranks find the kernels in numba's cache.
    training_step(lambda *qkv: attention(*qkv, [0, 1]), Setting().operands(1))()
    print(f"{len(lengths)} log-normal lengths: the busiest rank's time over the mean")
    for size in sizes:
        seconds = torch.tensor(run_ranks(time_rank, size, args=[lengths, 1, [None]]))
        print(f"  CP {size}: {seconds.max() / seconds.mean():.2f}x")
    lengths = [300] if quick else [1000] * 2
    print(f"Samples of {lengths[0]}: exact_chunk={CHUNK} over the default, summed over the ranks")
    for size in sizes:
        times = run_ranks(time_rank, size, args=[lengths, CHUNK, [None, CHUNK]])
        default, exact = torch.tensor(times).sum(0)
        print(f"  CP {size}: {exact / default:.2f}x of {default * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
