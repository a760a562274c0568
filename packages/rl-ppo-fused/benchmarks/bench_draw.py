"""Drawing a token a row, with its log-probability: beside plain torch, and the head's product."""

import argparse
import itertools

import torch
from ppo_bench_timing import COMMON, DEVICE, ON_GPU, best_times, machine, size

import rl_ppo_fused

RULES = {"temperature": {}, "top-k 50": {"top_k": 50}, "top-p 0.9": {"top_p": 0.9}}


def plain(logits, temperature, top_p=1.0, top_k=0):
    logits, ids = logits / temperature, None
    if top_k:
        logits, ids = logits.topk(top_k)
    if top_p < 1:
        logits, ids = logits.sort(descending=True)
        shares = logits.softmax(1)
        logits = logits.masked_fill(shares.cumsum(1) - shares >= top_p, -torch.inf)
    shares = logits.softmax(1)
    # Inverting the cumulative sum is several times as fast as torch.multinomial on a CPU.
    totals = shares.cumsum(1)
    picked = torch.searchsorted(totals, torch.rand_like(totals[:, :1]) * totals[:, -1:])
    return picked if ids is None else ids.gather(1, picked), shares.gather(1, picked).log()


def compare(rows, vocab, width, spread, rounds):
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    hidden = torch.ones(rows, width, dtype=dtype, device=DEVICE)
    weight = torch.ones(vocab, width, dtype=dtype, device=DEVICE)
    logits, seeds = spread * torch.randn(rows, vocab, device=DEVICE), torch.arange(rows)
    contestants = {"product": lambda: hidden @ weight.T}
    for name, rule in RULES.items():
        rule = rule | {"temperature": 0.8}
        contestants[name] = lambda rule=rule: rl_ppo_fused.draw(logits, seeds, seeds, **rule)
        contestants[name, "plain"] = lambda rule=rule: plain(logits, **rule)
    times = {name: 1e3 * seconds for name, seconds in best_times(contestants, rounds).items()}
    cells = [f"{times[name]:.2f} ms ({times[name, 'plain'] / times[name]:.1f}x)" for name in RULES]
    print(f"| {rows} x {vocab} | {times['product']:.1f} ms | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[COMMON])
    parser.add_argument("--rows", type=int, nargs="+", default=size([2], [1, 64], [1, 64]))
    parser.add_argument(
        "--vocab", type=int, nargs="+", default=size([2048], [49_152, 151_936], [151_936])
    )
    parser.add_argument("--width", type=int, default=size(32, 576, 4096))
    parser.add_argument("--spread", type=float, default=3.0, help="the logits' deviation")
    parser.add_argument("--rounds", type=int, default=size(1, 5, 20))
    options = parser.parse_args()
    print(f"draw on {machine()}; in brackets, how many times as fast as plain torch\n")
    print(f"| logits | product at width {options.width} | {' | '.join(RULES)} |")
    print("| --- " * (2 + len(RULES)) + "|")
    for vocab, rows in itertools.product(options.vocab, options.rows):
        compare(rows, vocab, options.width, options.spread, options.rounds)


if __name__ == "__main__":
    main()
