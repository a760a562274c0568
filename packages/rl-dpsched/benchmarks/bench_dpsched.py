"""Balance, micro-batches and planning time, beside two baselines under the same rules.

FFD packs the step by first fit decreasing and deals the micro-batches by Karmarkar–Karp.
KK deals the samples by Karmarkar–Karp and packs each rank by first fit decreasing.
Exits with status 1 if a plan misses its balance target, breaks the cap or has more micro-batches.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

from rl_dpsched import plan

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from dpsched_baselines import deal_then_pack, pack_then_deal, score
from dpsched_workloads import AWKWARD, QWEN3_8B, STANDARD, flops


def ours(lengths, layout):
    return plan(lengths, layout, cost=QWEN3_8B).steps[0].ranks


def baseline(method, lengths, layout):
    sizes = [layout.padded_length(n) for n in lengths]
    return method(sizes, list(map(flops, lengths)), layout.dp, layout.token_cap)


CONTESTANTS = {
    "ours": ours,
    "FFD": partial(baseline, pack_then_deal),
    "KK": partial(baseline, deal_then_pack),
}


def timed(contestant, lengths, layout):
    start = time.process_time()
    ranks = contestant(lengths, layout)
    return time.process_time() - start, ranks


def compare(name, workload, target):
    """Print the worst score, and the mean micro-batches and time, over the seeds."""
    layout, met, over_cap = workload.layout, True, 0
    scores, counts, times = ({who: [] for who in CONTESTANTS} for _ in range(3))
    seeds = range(1 if workload.samples > 10_000 else 5)
    for seed in seeds:
        lengths = workload.lengths(seed)
        costs = list(map(flops, lengths))
        rounds = [
            {who: timed(contestant, lengths, layout) for who, contestant in CONTESTANTS.items()}
            for _ in range(1 if workload.samples > 10_000 else 2)
        ]
        for who, (_, ranks) in rounds[0].items():
            scores[who].append(score(ranks, costs))
            counts[who].append(len(ranks[0]))
            times[who].append(min(results[who][0] for results in rounds))
        over_cap += sum(
            layout.micro_batch_tokens(lengths[i] for i in batch) > layout.token_cap
            for rank in rounds[0]["ours"][1]
            for batch in rank
        )
        met &= counts["ours"][-1] <= min(counts["FFD"][-1], counts["KK"][-1])
    met &= max(scores["ours"]) <= target and not over_cap
    cells = [
        " / ".join(f"{max(values):.4f}" for values in scores.values()),
        " / ".join(f"{sum(values) / len(seeds):4.1f}" for values in counts.values()),
        " / ".join(f"{1e3 * sum(values) / len(seeds):6.1f}" for values in times.values()),
    ]
    print(f"{name:16}", *cells, f"{over_cap:8}", "met" if met else "MISSED", sep="   ", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only steps of up to 1,024 samples")
    quick = parser.parse_args().quick
    print(f"{'ours / FFD / KK':19}{'busiest rank over bound':27}{'micro-batches':21}", end="")
    print(f"{'CPU milliseconds':27}over cap")
    met = [
        compare(name, workload, 1.002)
        for name, workload in STANDARD.items()
        if not quick or name != "huge"
    ]
    met += [compare(name, workload, 1.005) for name, workload in AWKWARD.items()]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
