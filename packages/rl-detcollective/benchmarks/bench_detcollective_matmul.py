"""`matmul` beside `torch.mm`, on the four weights of a transformer layer, for each of its products.

The weights of many layers take turns, so that they come from memory as they do in a model.
"""

import argparse

import torch
from detcollective_bench_tools import best_times

from rl_detcollective import matmul

# Outputs, inputs and leaves of the query-key-value, output, gate-up and down projections.
MODELS = {
    "smollm2-135m": ([(960, 576), (576, 576), (3072, 576), (576, 1536)], 3),
    "qwen3-8b": ([(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)], 8),
    "toy": ([(96, 64), (64, 64), (192, 64), (64, 96)], 2),
}


def calls_of(product, weights, rows, leaves):
    """Operands, leaves and output. Only a sum over the dimension that TP cuts has leaves."""
    calls, tensors = [], {}
    for index, weight in enumerate(weights):
        if index < 4:
            x, g = (torch.randn(rows, size).to(weight) for size in reversed(weight.shape))
            shape = {"x @ W.T": g.shape, "g @ W": x.shape, "g.T @ x": weight.shape}[product]
            tensors[index] = x, g, weight.new_empty(shape, dtype=torch.float32)
        (x, g, out), is_row_parallel = tensors[index % 4], index % 2 == 1
        if product == "x @ W.T":
            calls.append((x, weight.T, leaves if is_row_parallel else 1, out))
        elif product == "g @ W":
            calls.append((g, weight, 1 if is_row_parallel else leaves, out))
        else:
            calls.append((g.T, x, 1, out))
    return calls


def stock(a, b, out):
    if a.is_cuda and a.dtype != torch.float32:
        torch.mm(a, b, out_dtype=torch.float32, out=out)
    else:  # a CPU without bfloat16 instructions is fastest when it converts first
        torch.mm(a.float(), b.float(), out=out)


def compare(product, weights, rows, leaves, rounds):
    calls = calls_of(product, weights, rows, leaves)
    theirs, ours = best_times(
        [
            lambda: [stock(a, b, out) for a, b, _, out in calls],
            lambda: [matmul(a, b, leaves=count, out=out) for a, b, count, out in calls],
        ],
        weights[0].device,
        rounds,
    )
    flops = 2 * rows * sum(weight.numel() for weight in weights) / ours / 1e9
    speed = sum(weight.nbytes for weight in weights) / ours / 1e9
    print(
        f"| `{product}` | {rows} | {flops:.0f} | {speed:.1f} | {theirs / ours:.2f}x |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    options = parser.parse_args()
    is_cuda = options.device.type == "cuda"
    shapes, leaves = MODELS["toy" if options.quick else "qwen3-8b" if is_cuda else "smollm2-135m"]
    dtype = getattr(torch, options.dtype or ("bfloat16" if is_cuda else "float32"))
    layers = 1 if options.quick or is_cuda else 10
    weights = [torch.randn(shape, device=options.device, dtype=dtype) for shape in shapes * layers]

    flat = torch.ones(sum(weight.nbytes for weight in weights) // 4, device=options.device)
    (reading,) = best_times([flat.sum], options.device, options.rounds)
    print(f"`sum` reads memory at {flat.nbytes / reading / 1e9:.1f} GB/s.\n")
    print("| product | rows | GFLOP/s | GB/s of weights | speed-up over torch.mm |")
    print("| --- | --- | --- | --- | --- |")
    for rows in (1, 4, 8, 16, 32, 64):
        compare("x @ W.T", weights, rows, leaves, options.rounds)
    for rows in (256, 4096 if is_cuda else 1024):
        for product in ("x @ W.T", "g @ W", "g.T @ x"):
            compare(product, weights[: 12 if rows == 256 else 4], rows, leaves, options.rounds)


if __name__ == "__main__":
    main()
