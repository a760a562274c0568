"""Finding and planning prefix trees: the time, and the busiest rank's work beside other plans.

`samples` plans the samples and shares nothing. `after` plans the samples too, then shares what
meets in a micro-batch. `trees` plans the trees. Each is over the ideal, an equal share of the
distinct tokens' FLOPs.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

from rl_dpsched import Layout, PrefixTrees, plan

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from dpsched_workloads import QWEN3_8B, episodes

# The arguments of `episodes`, and the tasks that make 10 million tokens.
WORKLOADS = {
    "3 short turns": ({}, 2621),
    "the same, one system prompt": ({"system": 160, "task": 64}, 2621),
    "10 long turns, one system prompt": (
        {"system": 2000, "task": 300, "turns": 10, "sampled": range(50, 800), "observed": 300},
        42,
    ),
    "8 answers a prompt": (
        {"task": 150, "answers": 8, "turns": 1, "sampled": range(99, 6000)},
        391,
    ),
    "nothing shared": ({"task": range(100, 900), "answers": 1, "turns": 1}, 18800),
}


def timed(samples, layout):
    times = []
    for _ in range(2):
        start = time.perf_counter()
        trees = PrefixTrees(samples)
        result = plan(trees, layout, cost=QWEN3_8B)
        times.append(time.perf_counter() - start)
    return min(times), trees, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a twentieth of the tokens")
    scale = 20 if parser.parse_args().quick else 1
    layout = Layout(dp=64, max_tokens_per_gpu=16384)
    print("| workload | tokens | saved | samples / after / trees | s from lists / arrays |")
    for name, (shape, tasks) in WORKLOADS.items():
        samples = episodes(tasks // scale, **shape)
        arrays = [np.array(sample, np.int32) for sample in samples]
        from_lists = timed(samples, layout)[0]
        from_arrays, trees, result = timed(arrays, layout)
        (plain,) = plan(list(map(len, samples)), layout, cost=QWEN3_8B).steps
        after = [sum(trees.costs(rank, QWEN3_8B)) for rank in plain.ranks]
        ideal = trees.costs([range(len(samples))], QWEN3_8B)[0] / layout.dp
        peaks = [
            max(ranks) / ideal for ranks in (plain.rank_costs, after, result.steps[0].rank_costs)
        ]
        print(
            f"| {name} | {plain.tokens:,} | {result.saved:.0%} "
            f"| {' / '.join(f'{peak:.3f}' for peak in peaks)} "
            f"| {from_lists:.2f} / {from_arrays:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
