"""A GRPO update with LoRA beside a full one: time, and the rise in memory after the imports."""

import argparse
import time

from workloads import MODEL, in_new_process, make_samples, peak_memory


def updates(options, rank):
    from rl_megatron import Trainer, TrainerConfig

    start, samples = peak_memory(), make_samples([448] * (2 if options.quick else 4), 64, 2)
    settings = {"layout": {"max_tokens": 512}, "lora": {"rank": rank}}
    trainer = Trainer(TrainerConfig(model=options.model, dtype=options.dtype, **settings))
    trainer.update(make_samples([4, 4], 4, 2))  # loads the kernels
    seconds = []
    for _ in range(options.updates):
        began = time.perf_counter()
        trainer.update(samples)
        seconds.append(time.perf_counter() - began)
    return {"seconds": min(seconds), "start": start}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--updates", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="half of the tokens")
    options = parser.parse_args()
    full, lora = (in_new_process(updates, options, rank) for rank in (None, options.rank))
    print(f"| | full | LoRA, rank {options.rank} | ratio |\n| --- | --- | --- | --- |")
    for name, (one, other) in {
        "Update, s": (full["seconds"], lora["seconds"]),
        "Rise in memory, GiB": (full["peak"] - full["start"], lora["peak"] - lora["start"]),
    }.items():
        print(f"| {name} | {one:.2f} | {other:.2f} | {other / one:.2f} |")


if __name__ == "__main__":
    main()
