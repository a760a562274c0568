"""An `sft` update beside a plain `transformers` loop: its time, and its process's peak memory.

The loop takes one sample at a time, so it has no padding, and uses torch's fused Adam. In bfloat16
it runs under autocast. A first, short update on each side loads the kernels and makes Adam's state.
"""

import argparse
import random
import time

from workloads import MODEL, in_new_process, make_samples

PROMPT = 32


def best_of(update, samples, options):
    update(make_samples([4, 4], 4, 1))
    seconds, losses = [], []
    for _ in range(options.updates):
        start = time.perf_counter()
        losses.append(update(samples))
        seconds.append(time.perf_counter() - start)
    return {"seconds": min(seconds), "loss": losses[0]}


def lockstep(samples, dtype, options):
    from rl_megatron import Trainer, TrainerConfig

    settings = {"algorithm": {"name": "sft"}, "optimizer": {"lr": 1e-6}}
    trainer = Trainer(TrainerConfig(model=options.model, dtype=dtype, **settings))
    return best_of(lambda samples: trainer.update(samples)["loss"], samples, options)


def plain(samples, dtype, options):
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    adam = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0, fused=True)

    def update(samples):
        trained = sum(sample.response_length for sample in samples)
        total = 0.0
        for sample in samples:
            tokens = torch.tensor([sample.tokens], device=device)
            labels = tokens.clone()
            labels[:, : -sample.response_length] = -100
            with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
                loss = model(tokens, labels=labels, use_cache=False).loss
            loss = loss * sample.response_length / trained
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        model.lm_head.weight[0, 0].item()  # waits for a GPU
        return total

    return best_of(update, samples, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--cases", nargs="+", default=["short", "long"], choices=["short", "long"])
    parser.add_argument("--updates", type=int, default=1, help="the best of these counts")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    options = parser.parse_args()
    rng = random.Random(0)
    cases = {"short": [rng.randrange(30, 270) for _ in range(10)], "long": [3000 - PROMPT]}
    print("| Samples | dtype | Time | The loop's | Speed | Memory | The loop's | Ratio | Losses |")
    print("| --- " * 9 + "|")
    for case in options.cases:
        lengths = [min(length, 8) if options.quick else length for length in cases[case]]
        samples = make_samples(lengths, PROMPT, 1)
        name = f"{len(samples)}, of {sum(len(x.tokens) for x in samples):,} tokens in all"
        for dtype in options.dtypes:
            ours, theirs = (in_new_process(x, samples, dtype, options) for x in (lockstep, plain))
            print(
                f"| {name} | {dtype} | {ours['seconds']:.1f} s | {theirs['seconds']:.1f} s "
                f"| {theirs['seconds'] / ours['seconds']:.2f}× | {ours['peak']:.2f} GiB "
                f"| {theirs['peak']:.2f} GiB | {ours['peak'] / theirs['peak']:.2f} "
                f"| {ours['loss']:.3f}, {theirs['loss']:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
