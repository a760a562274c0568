"""The cost of exact mode: a GRPO update with and without it, in time and in peak memory.

Each mode has a process of its own. They take turns, and each one's best update counts.
"""

import argparse
import random
import time

from workloads import MODEL, own_process, peak_memory

from rl_megatron import Sample

LENGTHS = {
    "2 samples of about 1,000 tokens": [980, 1040],
    "12 samples of 30 to 600 tokens": [30, 40, 52, 68, 90, 117, 154, 202, 265, 348, 457, 600],
}
TRAINERS = {}  # this process's, kept between the calls that it is sent


def samples_of(lengths, scale):
    """They share nothing, so neither mode can save a token. A tenth of each is its prompt."""
    rng, samples = random.Random(0), []
    for index, length in enumerate(length // scale for length in lengths):
        tokens = [index, *rng.choices(range(20, 900), k=length - 1)]
        samples.append(Sample(tokens, length * 9 // 10, rng.random(), index // 2))
    return samples


def trainer(model, dtype, exact, dp):
    from rl_megatron import Trainer, TrainerConfig

    layout = {"dp": dp, "distributed_optimizer": dp > 1}
    return Trainer(TrainerConfig(model=model, dtype=dtype, exact=exact, layout=layout))


def update(settings, samples):
    if settings not in TRAINERS:
        TRAINERS[settings] = trainer(*settings)
    start = time.perf_counter()
    TRAINERS[settings].update(samples)
    return time.perf_counter() - start


def on_one_rank(options, scale):
    best = {name: [float("inf")] * 2 for name in LENGTHS}
    with own_process() as default, own_process() as exact:
        modes = [
            (call, (options.model, options.dtype, call is exact, 1)) for call in (default, exact)
        ]
        for call, mode in modes:  # this loads the kernels, and touches the optimizer's memory
            call(update, mode, samples_of([40, 40], 1))
        for _ in range(options.updates):
            for name, lengths in LENGTHS.items():
                for index, (call, mode) in enumerate(modes):
                    seconds = call(update, mode, samples_of(lengths, scale))
                    best[name][index] = min(best[name][index], seconds)
        peaks = [default(peak_memory), exact(peak_memory)]
    return {f"{name}, s": times for name, times in best.items()} | {"Peak memory, GiB": peaks}


def peak_of_a_rank(settings, samples):
    update(settings, samples_of([8, 8], 1))
    update(settings, samples)
    return peak_memory()


def sharded(options, scale):
    import torch

    from rl_testing import run_ranks

    backend, peaks = "nccl" if torch.cuda.is_available() else "gloo", []
    samples = samples_of([1000] * options.dp, scale)
    for exact in (False, True):
        arguments = (options.model, options.dtype, exact, options.dp), samples
        found = run_ranks(peak_of_a_rank, options.dp, args=arguments, backend=backend, timeout=900)
        peaks.append(max(found))
    return {f"Peak memory of a rank at DP {options.dp}, GiB": peaks}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--updates", type=int, default=2)
    parser.add_argument(
        "--dp", type=int, default=1, help="above 1: only the memory, with the distributed optimizer"
    )
    parser.add_argument("--quick", action="store_true", help="an eighth of the tokens")
    options = parser.parse_args()
    rows = (on_one_rank if options.dp == 1 else sharded)(options, 8 if options.quick else 1)
    print("| | default | exact | ratio |\n| --- | --- | --- | --- |")
    for name, (default, exact) in rows.items():
        print(f"| {name} | {default:.2f} | {exact:.2f} | {exact / default:.2f} |")


if __name__ == "__main__":
    main()
