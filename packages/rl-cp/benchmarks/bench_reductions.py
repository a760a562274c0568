"""rl-cp's reductions, forward and backward, beside a loop over samples and torch's best operator.

Contestants take turns on one CPU thread, and each one's best round counts. It also shows how far
the usual mean of micro-batch means puts a gradient from the whole batch's.
"""

import argparse
import sys
import time
from functools import partial
from types import SimpleNamespace

import torch

import rl_cp
from rl_cp import compat


def best_times(contestants, rounds, device):
    best = dict.fromkeys(contestants, float("inf"))
    for _ in range(rounds):
        for name, run in contestants.items():
            run()  # refill the caches that the last contestant emptied
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            run()
            torch.get_device_module(device).synchronize()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def differentiate(loss, x):
    value = loss(x)
    return value, *torch.autograd.grad(value, x)


def compare_speed(samples, mean_response, device):
    """Every contestant computes the sum over samples of each one's mean trained value."""
    lengths = torch.randint(1, 2 * mean_response, (samples,)).tolist()
    totals = [length + 32 for length in lengths]
    masks = [(torch.rand(length, device=device) < 0.9).float() for length in lengths]

    def build():
        return rl_cp.Shard(rl_cp.Batch(totals, lengths, masks), rl_cp.Layout(), device=device)

    shard = build()
    every = torch.rand(sum(lengths), device=device, requires_grad=True)
    trained = shard.take_trained(every).detach().requires_grad_()
    weights = shard.take_trained(rl_cp.token_weights(shard.batch, "sample")) * samples
    counts, owners = shard.batch.trained_counts.to(device), shard.trained_sample_index
    divisors = counts.clamp(min=1)

    def loop(x):
        pairs = zip(x.split(lengths), masks, strict=True)
        return sum((part * mask).sum() / mask.sum().clamp(min=1) for part, mask in pairs)

    losses = {
        "loop": (loop, every),
        "index_add": (
            lambda x: (x.new_zeros(samples).index_add(0, owners, x) / divisors).sum(),
            trained,
        ),
        "segment_reduce": (
            lambda x: (torch.segment_reduce(x, "sum", lengths=counts) / divisors).sum(),
            trained,
        ),
        "weighted_sum": (lambda x: rl_cp.weighted_sum(x, weights), trained),
        "sample_means": (lambda x: shard.sample_means(x, None).sum(), trained),
        "sample_means, exact": (lambda x: shard.sample_means(x, None, exact=True).sum(), trained),
        "compat": (compat.get_sum_of_sample_mean(totals, lengths, masks), every),
        "compat, built anew": (
            lambda x: compat.get_sum_of_sample_mean(totals, lengths, masks)(x),
            every,
        ),
    }
    runs = {name: partial(differentiate, *case) for name, case in losses.items()}
    value, gradient = runs["loop"]()
    for name, run in runs.items():
        expected = gradient if losses[name][1] is every else shard.take_trained(gradient)
        torch.testing.assert_close(run(), (value, expected), rtol=1e-4, atol=0)
    times = best_times(runs | {"building a Shard": build}, 5, device)
    operator = min(times["index_add"], times["segment_reduce"])
    print(f"\n{samples:,} samples of {mean_response:,} response tokens on average")
    print(f"{'':22}{'ms':>8}{'over loop':>11}{'over torch':>12}")
    for name, seconds in times.items():
        ratios = f"{times['loop'] / seconds:10.1f}×{operator / seconds:11.2f}×"
        print(f"{name:22}{seconds * 1e3:8.2f}{ratios if name in runs else ''}")


def compare_statistics(tokens, device):
    """Whitening and a metric, beside the usual float32 forms, which cover one rank and round."""
    x = torch.randn(tokens, device=device)
    mask = torch.arange(tokens, device=device) % 500 < 400

    def mean(values):
        return (values * mask).sum() / mask.sum()

    def whiten():
        centred = x - mean(x)
        return centred * (mean(centred * centred) + 1e-8).rsqrt() * mask

    contestants = {
        "plain whitening": whiten,
        "whiten": partial(rl_cp.whiten, x, None, mask=mask),
        "whiten, exact": partial(rl_cp.whiten, x, None, mask=mask, exact=True),
        "plain masked mean": partial(mean, x),
        "Metrics.mean": partial(rl_cp.Metrics().mean, "x", x, mask=mask),
    }
    print(f"\n{tokens:,} tokens{'ns a token':>20}")
    for name, seconds in best_times(contestants, 5, device).items():
        print(f"{name:22}{seconds * 1e9 / tokens:8.1f}")


def compare_gradients():
    """The token mean of 64 samples' policy gradients, in 16 micro-batches of 4."""
    lengths = (torch.randn(64) * 0.8).exp().mul(200).long().clamp(min=1)
    model = torch.nn.Sequential(torch.nn.Embedding(100, 32), torch.nn.Linear(32, 100))
    tokens = torch.randint(100, (int(lengths.sum()) + 1,))
    losses = torch.nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:], reduction="none")
    losses = losses * torch.randn(64).repeat_interleave(lengths)
    sizes = lengths.view(16, 4).sum(1).tolist()
    weights = rl_cp.token_weights(rl_cp.Batch(lengths + 1, lengths), "token")

    def gradient(loss):
        return torch.autograd.grad(loss, model[1].weight, retain_graph=True)[0]

    whole = gradient(losses.mean())
    for name, shares in {
        "mean of means": [part.mean() / 16 for part in losses.split(sizes)],
        "weighted_sum": map(rl_cp.weighted_sum, losses.split(sizes), weights.split(sizes)),
    }.items():
        error = (sum(map(gradient, shares)) - whole).norm() / whole.norm()
        print(f"{name}: the gradient is off by {error:.1e} of its norm")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    mpu = SimpleNamespace(
        get_context_parallel_world_size=lambda: 1, get_context_parallel_rank=lambda: 0
    )
    sys.modules["megatron.core"] = SimpleNamespace(mpu=mpu)
    compare_gradients()
    for samples, mean_response in [(16, 16)] if args.quick else [(1024, 128), (1024, 1024)]:
        compare_speed(samples, mean_response, args.device)
        compare_statistics(samples * mean_response, args.device)


if __name__ == "__main__":
    main()
