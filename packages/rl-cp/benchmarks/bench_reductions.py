"""Forward and backward of rl-cp's reductions, beside loops that split by sample and sum each.

Runs on one CPU thread. Contestants take turns, and each one's best round counts.
"""

import sys
import time
from functools import partial
from types import SimpleNamespace

import torch

import rl_cp
from rl_cp import compat

SAMPLES = 1024
MEAN_RESPONSES = (128, 1024)


def best_times(contestants, rounds):
    best = dict.fromkeys(contestants, float("inf"))
    for _ in range(rounds):
        for name, run in contestants.items():
            run()  # refill the caches that the last contestant emptied
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def build(samples, mean_response):
    """Timed functions by name, and each one's baseline."""
    responses = torch.randint(1, 2 * mean_response, (samples,))
    lengths, totals = responses.tolist(), (responses + 32).tolist()
    masks = [(torch.rand(n) < 0.9).float() for n in lengths]
    batch = rl_cp.Batch(totals, lengths, masks)
    shard = rl_cp.Shard(batch, rl_cp.Layout())
    counts = batch.trained_counts.tolist()
    every = torch.rand(sum(lengths), requires_grad=True)
    trained = shard.take_trained(every).detach().requires_grad_()
    weights = shard.take_trained(rl_cp.token_weights(batch, "sample")) * samples
    reducer = compat.get_sum_of_sample_mean(totals, lengths, masks)

    def plain_loop(x):
        return torch.stack([part.sum() for part in x.split(counts)]).sum()

    def mean_loop(x):
        return sum(part.sum() / max(len(part), 1) for part in x.split(counts))

    def masked_loop(x):
        pairs = zip(x.split(lengths), masks, strict=True)
        return sum((part * mask).sum() / mask.sum().clamp(min=1) for part, mask in pairs)

    def differentiate(loss, x):
        value = loss(x)
        return value, *torch.autograd.grad(value, x)

    cases = {
        "sample_sums": (lambda x: shard.sample_sums(x, None).sum(), plain_loop, trained),
        "sample_means": (lambda x: shard.sample_means(x, None).sum(), mean_loop, trained),
        "weighted_sum": (lambda x: rl_cp.weighted_sum(x, weights), mean_loop, trained),
        "get_sum_of_sample_mean": (reducer, masked_loop, every),
        "sample_means, exact": (
            lambda x: shard.sample_means(x, None, exact=True).sum(),
            mean_loop,
            trained,
        ),
    }
    ours, loops = {}, {}
    for name, (fast, loop, x) in cases.items():
        ours[name], loops[name] = partial(differentiate, fast, x), partial(differentiate, loop, x)
        if samples == SAMPLES:
            torch.testing.assert_close(ours[name](), loops[name](), rtol=1e-4, atol=0)
    ours["building Batch and Shard"] = lambda: rl_cp.Shard(
        rl_cp.Batch(totals, lengths, masks), rl_cp.Layout()
    )
    ours["building the compat function too"] = lambda: differentiate(
        compat.get_sum_of_sample_mean(totals, lengths, masks), every
    )
    loops["building the compat function too"] = loops["get_sum_of_sample_mean"]
    return ours, loops


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    mpu = SimpleNamespace(
        get_context_parallel_world_size=lambda: 1, get_context_parallel_rank=lambda: 0
    )
    sys.modules["megatron.core"] = SimpleNamespace(mpu=mpu)
    for mean_response in MEAN_RESPONSES:
        ours, loops = build(SAMPLES, mean_response)
        larger, _ = build(10 * SAMPLES, mean_response)
        print(f"\n{SAMPLES:,} samples, {mean_response:,} response tokens on average")
        print(f"{'':34}{'ms':>8}{'loop ms':>10}{'speed-up':>10}{'time at 10× the samples':>26}")
        for name, run in ours.items():
            if name in loops:
                times = best_times({"ours": run, "loop": loops[name]}, rounds=10)
                loop = f"{times['loop'] * 1e3:10.1f}{times['loop'] / times['ours']:9.1f}×"
            else:
                times, loop = best_times({"ours": run}, rounds=3), ""
            rounds = 1 if times["ours"] > 0.01 else 5
            growth = best_times({"larger": larger[name]}, rounds)["larger"] / times["ours"]
            print(f"{name:34}{times['ours'] * 1e3:8.2f}{loop:20}{growth:25.1f}×")


if __name__ == "__main__":
    main()
