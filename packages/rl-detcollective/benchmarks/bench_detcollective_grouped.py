"""The grouped products beside torch's `grouped_mm`, on experts of Qwen3-30B-A3B's size."""

import argparse

import torch
import torch.nn.functional as F
from detcollective_bench_tools import best_times

from rl_detcollective import add_grouped_products, grouped_matmul


def contestants(weights, rows_each):
    """For each product, torch's call and ours. Some experts get far more rows than others."""
    experts, outputs, inputs = weights.shape
    rows = experts * rows_each
    chosen = torch.multinomial(torch.randn(experts).exp(), rows, replacement=True)
    bounds = F.pad(chosen.bincount(minlength=experts).cumsum(0), (1, 0)).to(weights.device)
    ends = bounds[1:].int()
    x, g = (torch.randn(rows, size).to(weights) for size in (inputs, outputs))
    total = torch.zeros_like(weights, dtype=torch.float32)
    options = {"dtype": weights.dtype, "paired": True}
    return {
        "x @ W.T": [
            lambda: F.grouped_mm(x, weights.mT, offs=ends),
            lambda: grouped_matmul(x, weights.mT, bounds, **options),
        ],
        "g @ W": [
            lambda: F.grouped_mm(g, weights, offs=ends),
            lambda: grouped_matmul(g, weights, bounds, **options),
        ],
        "+= g.T @ x": [
            lambda: total.add_(F.grouped_mm(g.T, x, offs=ends)),
            lambda: add_grouped_products(total, g.T, x, bounds, paired=True),
        ],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    options = parser.parse_args()
    is_cuda = options.device.type == "cuda"
    shape = (4, 32, 64) if options.quick else (128 if is_cuda else 16, 768, 2048)
    torch.manual_seed(0)
    print("| dtype | product | mean rows an expert | ms | speed-up over grouped_mm |")
    print("| --- | --- | --- | --- | --- |")
    for dtype in ["bfloat16"] if is_cuda else ["float32", "bfloat16"]:
        weights = torch.randn(shape, device=options.device, dtype=getattr(torch, dtype))
        for rows_each in (2, 16, 256):
            for product, calls in contestants(weights, rows_each).items():
                theirs, ours = best_times(calls, options.device, options.rounds)
                cells = dtype, f"`{product}`", rows_each, f"{ours * 1e3:.3g}"
                print("|", " | ".join(map(str, cells)), f"| {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
