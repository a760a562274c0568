"""Time a launch of four gloo ranks that all-reduce one number, beside torch's own launchers."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import rl_testing

WORLD_SIZE = 4
ROUNDS = 3
QUICK_REPEATS = 5


def work() -> None:
    x = torch.ones(1)
    dist.all_reduce(x)
    if x.item() != WORLD_SIZE:
        raise RuntimeError(f"wrong sum: {x.item()}")


def join_and_work(rank: int, store: str) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # gloo greets on stdout.
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=WORLD_SIZE)
    work()
    dist.destroy_process_group()


def with_torch(start_method: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        args = (f"{directory}/store",)
        if start_method == "spawn":
            mp.spawn(join_and_work, args, nprocs=WORLD_SIZE)
        else:
            mp.start_processes(join_and_work, args, nprocs=WORLD_SIZE, start_method=start_method)


def one_rank_fails() -> None:
    def fail() -> None:
        if dist.get_rank() == 1:
            raise ValueError("on purpose")
        work()

    try:
        rl_testing.run_ranks(fail, WORLD_SIZE, timeout=3600)
    except rl_testing.RankError:
        return
    raise RuntimeError("the failure was not reported")


def seconds(launch: Callable[[], object]) -> float:
    start = time.perf_counter()
    launch()
    return time.perf_counter() - start


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    multiprocessing.set_forkserver_preload(["torch", "rl_testing"])
    baseline = "torch.multiprocessing.spawn"
    layout = rl_testing.Layout(dp=2, cp=2)
    launches = {
        baseline: lambda: with_torch("spawn"),
        "start_processes, preloaded forkserver": lambda: with_torch("forkserver"),
        "run_ranks": lambda: rl_testing.run_ranks(work, WORLD_SIZE),
        "run_ranks, collectives checked": lambda: rl_testing.run_ranks(
            work, WORLD_SIZE, check_collectives=True
        ),
        "run_ranks, one rank raises": one_rank_fails,
        "run_layout, DP 2 × CP 2": lambda: rl_testing.run_layout(lambda rank: work(), layout),
    }
    cold = seconds(launches["run_ranks"])
    best = dict.fromkeys(launches, float("inf"))
    for _ in range(ROUNDS):
        for name, launch in launches.items():
            for _ in range(1 if name == baseline else QUICK_REPEATS):
                best[name] = min(best[name], seconds(launch))
    best["run_ranks, first launch (once)"] = cold
    print(f"{WORLD_SIZE} ranks, {os.cpu_count()} cores, torch {torch.__version__}; best times")
    for name, taken in best.items():
        print(f"{name:40}{taken * 1000:8.0f} ms{best[baseline] / taken:8.1f}× spawn's speed")


if __name__ == "__main__":
    main()
