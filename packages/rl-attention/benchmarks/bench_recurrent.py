"""A recurrent layer's convolution and scan, forward and backward, as a sample grows.

The widths are those of Qwen3.5-0.8B and of Nemotron 3 Nano. Each row has a process of its own, so
that its peak memory is its own. `--transformers` adds that library's functions.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import torch.nn.functional as F

from rl_attention import gated_delta_rule, mamba2, short_convolution

# Groups, heads, key_dim and value_dim.
SIZES = {"delta rule": (16, 16, 128, 128), "Mamba-2": (8, 64, 128, 64)}


def split(kind, x):
    groups, heads, key_dim, value_dim = SIZES[kind]
    q, k, v = x.split([groups * key_dim, groups * key_dim, heads * value_dim], -1)
    return (
        q.unflatten(-1, (groups, -1)),
        k.unflatten(-1, (groups, -1)),
        v.unflatten(-1, (heads, -1)),
    )


def ours(kind, x, weight, rates, steps):
    bounds = [0, len(x)]
    q, k, v = split(kind, short_convolution(x, weight, None, bounds))
    if kind == "Mamba-2":
        return mamba2(q, k, v, rates * steps, steps, None, bounds)
    return gated_delta_rule(q, k, v, rates * steps, steps, bounds)


def theirs(kind, x, weight, rates, steps):
    from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    convolved = F.conv1d(x.T[None], weight[:, None], padding=3, groups=len(weight))[..., : len(x)]
    q, k, v = split(kind, F.silu(convolved).mT)
    steps = steps[None]
    if kind == "Mamba-2":
        return mamba2_chunk_scan(v, steps, rates, k, q, chunk_size=128)
    options = {"g": rates * steps, "beta": steps, "use_qk_l2norm_in_kernel": True}
    return torch_chunk_gated_delta_rule(q, k, v, **options)[0]


def peak_bytes():
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.max_memory_allocated() or resident


def measure(layer, kind, tokens, clock, device):
    groups, heads, key_dim, value_dim = SIZES[kind]
    channels = 2 * groups * key_dim + heads * value_dim

    def run(tokens):
        shapes = (tokens, channels), (channels, 4), (heads,), (tokens, heads)
        x, weight, rates, steps = (torch.rand(x, device=device, requires_grad=True) for x in shapes)
        start = clock()
        layer(kind, x, weight, -rates, steps).sum().backward()
        weight.grad[0, 0].item()  # waits for a GPU
        return clock() - start

    run(2)
    before = peak_bytes()
    return min(run(tokens) for _ in range(2)), peak_bytes() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1000, 3000, 10_000])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    layers = {"rl-attention": ours} | ({"transformers": theirs} if options.transformers else {})
    print("| | tokens | µs a token | KiB a token |\n| --- | --- | --- | --- |")
    for kind in SIZES:
        for tokens in [64] if options.quick else options.lengths:
            for name, layer in layers.items():
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    job = pool.submit(measure, layer, kind, tokens, clock, options.device)
                    seconds, memory = job.result()
                each = f"{seconds / tokens * 1e6:.0f} | {memory / tokens / 1024:.0f}"
                print(f"| {kind}: {name} | {tokens:,} | {each} |", flush=True)


if __name__ == "__main__":
    main()
