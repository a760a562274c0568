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
from types import SimpleNamespace

from rl_dpsched import plan
from rl_dpsched.compat import build_dp_schedule

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from dpsched_baselines import deal_then_pack, karmarkar_karp, pack_then_deal, score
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


def through_compat(options, lengths, layout):
    shape = {"hidden_size": 4096, "ffn_hidden_size": 12288, "num_layers": 36, "vocab_size": 151936}
    heads = {"num_attention_heads": 32, "num_query_groups": 8, "kv_channels": 128}
    args = SimpleNamespace(**shape, **heads, **options, max_tokens_per_gpu=layout.token_cap)
    sizes = {"dp_size": layout.dp, "cp_size": 1}
    count = len(lengths)
    build_dp_schedule(args, sizes, lengths, global_batch_size=count, rollout_indices=range(count))


def static_kk(lengths, layout):
    runs = [sum(map(flops, lengths[at : at + 2])) for at in range(0, len(lengths), 2)]
    return karmarkar_karp(runs, layout.dp)


def time_compat():
    """Each mode of `build_dp_schedule`, beside a one-pass baseline."""
    dynamic = {"use_dynamic_batch_size": True}
    static = {"use_dynamic_batch_size": False, "micro_batch_size": 2}
    modes = {
        "dynamic, balanced": (dynamic | {"balance_data": True}, CONTESTANTS["FFD"]),
        "dynamic": (dynamic | {"balance_data": False}, CONTESTANTS["FFD"]),
        "static, balanced": (static | {"balance_data": True}, static_kk),
    }
    print("\ncompat / baseline, in CPU milliseconds")
    for name, (options, other) in modes.items():
        cells = []
        for samples, dp in (96, 4), (1920, 24), (19_200, 96):
            workload = STANDARD["math"]._replace(samples=samples, dp=dp)
            given = workload.lengths(7), workload.layout
            sides = partial(through_compat, options), other
            times = (min(timed(side, *given)[0] for _ in range(2)) for side in sides)
            cells.append(f"{samples:,} samples: " + " / ".join(f"{1e3 * t:.2f}" for t in times))
        print(f"{name:19}", *cells, sep="   ")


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
    time_compat()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
