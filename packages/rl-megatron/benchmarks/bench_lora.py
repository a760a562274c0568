"""A GRPO update with LoRA beside a full one: time, and the rise in memory after the imports.

Each has a process of its own. They take turns, and each one's best update counts.
"""

import argparse
import time

from workloads import MODEL, make_samples, own_process, peak_memory

HELD = {}  # this process's trainer, between the calls that it is sent


def build(options, rank):
    """Returns the memory that the imports took."""
    from rl_megatron import Trainer, TrainerConfig

    imports, settings = peak_memory(), {"layout": {"max_tokens": 512}, "lora": {"rank": rank}}
    HELD["trainer"] = Trainer(TrainerConfig(model=options.model, dtype=options.dtype, **settings))
    update(make_samples([4, 4], 4, 2))  # loads the kernels
    return imports


def update(samples):
    started = time.perf_counter()
    HELD["trainer"].update(samples)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="half of the tokens")
    options = parser.parse_args()
    samples = make_samples([448] * (2 if options.quick else 4), 64, 2)
    with own_process() as full, own_process() as lora:
        imports = full(build, options, None), lora(build, options, options.rank)
        turns = [(full(update, samples), lora(update, samples)) for _ in range(options.updates)]
        rises = full(peak_memory) - imports[0], lora(peak_memory) - imports[1]
    print(f"| | full | LoRA, rank {options.rank} | ratio |\n| --- | --- | --- | --- |")
    best = map(min, zip(*turns, strict=True))
    for name, (one, other) in {"Update, s": best, "Rise in memory, GiB": rises}.items():
        print(f"| {name} | {one:.2f} | {other:.2f} | {other / one:.2f} |")


if __name__ == "__main__":
    main()
