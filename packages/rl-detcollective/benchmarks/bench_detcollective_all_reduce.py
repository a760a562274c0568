"""The tree's all-reduce beside gloo's, in place on float32: time and bytes sent."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

from rl_detcollective import DeterministicCollective
from rl_detcollective._check import time_all_reduce
from rl_testing import run_ranks

SIZES_KIB = [1, 16, 256, 1024, 4096, 16384, 65536]


def bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def bytes_sent(call) -> int:
    """What this rank writes to its sockets during one call."""
    dist.barrier()
    before = bytes_written()
    call()
    return bytes_written() - before


def measure(rounds: int, sizes: list[int]) -> list[tuple]:
    rows = []
    with DeterministicCollective() as shared, DeterministicCollective(shared_memory=False) as plain:
        for kib in sizes:
            x = torch.zeros(kib * 256)
            seconds = time_all_reduce([shared, plain], kib << 10, rounds)
            sent = bytes_sent(lambda x=x: plain.all_reduce(x, out=x))
            rows.append((kib, *seconds, sent, bytes_sent(lambda x=x: dist.all_reduce(x))))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--quick", action="store_true", help="small sizes, once")
    options = parser.parse_args()
    arguments = (1, SIZES_KIB[:2]) if options.quick else (options.rounds, SIZES_KIB)
    rows = run_ranks(measure, options.ranks, args=arguments, timeout=600)[0]
    print(
        f"{'KiB':>6} {'gloo ms':>9} {'shared memory':>19} {'no shared memory':>19}"
        f" {'bytes sent':>11} {'by gloo':>11}"
    )
    for kib, shared, plain, gloo, sent, sent_by_gloo in rows:
        ours = [f"{seconds * 1e3:9.3f} ms {gloo / seconds:5.2f}x" for seconds in (shared, plain)]
        print(f"{kib:6} {gloo * 1e3:9.3f}", *ours, f"{sent:11} {sent_by_gloo:11}")


if __name__ == "__main__":
    main()
