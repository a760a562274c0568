"""Time a launch of four gloo ranks that all-reduce one number, beside a plain fork server.

That is `torch.multiprocessing.start_processes` on a fork server that has imported torch.
"""

import argparse
import logging
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import rl_testing

WORLD_SIZE = 4


def work() -> None:
    x = torch.ones(1)
    dist.all_reduce(x)
    if x.item() != WORLD_SIZE:
        raise RuntimeError(f"wrong sum: {x.item()}")


def fail() -> None:
    if dist.get_rank() == 1:
        raise ValueError("on purpose")
    work()


def join_and_call(rank: int, store: str, fn: Callable[[], None]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # gloo greets on stdout.
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=WORLD_SIZE)
    fn()
    dist.destroy_process_group()


def with_torch(fn: Callable[[], None], start_method: str = "forkserver") -> None:
    with tempfile.TemporaryDirectory() as directory:
        args = (f"{directory}/store", fn)
        mp.start_processes(join_and_call, args, nprocs=WORLD_SIZE, start_method=start_method)


def until_it_fails(launch: Callable[[], object]) -> None:
    try:
        launch()
    except (rl_testing.RankError, mp.ProcessRaisedException):
        return
    raise RuntimeError("the failure was not reported")


def seconds(launch: Callable[[], object]) -> float:
    start = time.perf_counter()
    launch()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round, and no spawn")
    quick = parser.parse_args().quick
    os.environ["OMP_NUM_THREADS"] = "1"
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    multiprocessing.set_forkserver_preload(["torch", "rl_testing"])
    run_ranks = partial(rl_testing.run_ranks, world_size=WORLD_SIZE)
    plain = partial(with_torch, work)
    pairs = {
        "a launch": (partial(run_ranks, work), plain),
        "with the collective check": (partial(run_ranks, work, check_collectives=True), plain),
        "until an exception is reported": (
            partial(until_it_fails, partial(run_ranks, fail)),
            partial(until_it_fails, partial(with_torch, fail)),
        ),
    }
    first = [seconds(launch) for launch in pairs["a launch"]]
    times = {name: ([], []) for name in pairs}
    for _ in range(1 if quick else 8):
        for name, launches in pairs.items():
            for taken, launch in zip(times[name], launches, strict=True):
                taken.append(seconds(launch))
    best = {name: list(map(min, sides)) for name, sides in times.items()}
    print(f"{WORLD_SIZE} ranks, {os.cpu_count()} cores, torch {torch.__version__}; best times")
    print(f"{'':32}{'run_ranks':>11}{'fork server':>14}")
    for name, (ours, theirs) in (best | {"the first launch (once)": first}).items():
        print(f"{name:32}{ours * 1000:8.0f} ms{theirs * 1000:11.0f} ms{theirs / ours:8.2f}×")
    if not quick:
        print(f"spawn (once): {seconds(partial(with_torch, work, 'spawn')) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
