"""`ExactSum` on one thread a rank, beside the order-dependent sums that it replaces."""

import argparse
import functools

import torch
import torch.distributed as dist
from detcollective_bench_tools import best_times

from rl_detcollective import ExactSum
from rl_testing import run_ranks


def rows_of(calls, size, device, rounds=5):
    """Nanoseconds an element, and the cost beside the first call."""
    times = best_times(list(calls.values()), device, rounds)
    return [
        f"| {name} | {seconds * 1e9 / size:.3g} | {seconds / times[0]:.2f}x |"
        for name, seconds in zip(calls, times, strict=True)
    ]


def adding(shape, device):
    term = torch.randn(shape, device=device)
    plain, calls = torch.zeros_like(term), {}
    calls["float32 `add_`"] = lambda: plain.add_(term)
    for kind in ("", ", compact"):
        total = ExactSum(shape, device, compact=bool(kind))
        calls[f"`add`{kind}"] = functools.partial(total.add, term)
        calls[f"`value`{kind}"] = functools.partial(total.value, out=plain)
    return rows_of(calls, term.numel(), device)


def multiplying(shape, tokens, device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    grad, x = (torch.randn(tokens, size, device=device, dtype=dtype) for size in shape)
    plain, total = torch.zeros(shape, device=device), ExactSum(shape, device, compact=True)
    widen = {"out_dtype": torch.float32} if device.type == "cuda" else {}
    calls = {
        f"`addmm_` of {tokens} tokens": lambda: torch.addmm(plain, grad.T, x, out=plain, **widen)
    }
    for chunk in (64, 256, 1024):
        add = functools.partial(total.add_products, grad.T, x, range(0, tokens + 1, chunk))
        calls[f"`add_products`, compact, in chunks of {chunk}"] = add
    return rows_of(calls, plain.numel(), device)


def reducing(size):
    term = torch.randn(size)
    calls = {"gloo's float32 all-reduce, two ranks": lambda: dist.all_reduce(term)}
    for kind in ("", ", compact"):
        calls[f"`all_reduce`{kind}"] = ExactSum(size, compact=bool(kind)).add(term).all_reduce
    return rows_of(calls, size, term.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    options = parser.parse_args()
    device, width = options.device, 32 if options.quick else 4096
    torch.set_num_threads(1)
    rows = adding((width, width), device)
    if device.type == "cuda":
        rows += multiplying((3 * width, width), 4096, device)
    else:
        rows += multiplying((32, 32) if options.quick else (3072, 576), 1024, device)
        rows += run_ranks(reducing, 2, args=(width * width // 2,))[0]
    print("| operation | ns an element | cost |", "| --- | --- | --- |", *rows, sep="\n")


if __name__ == "__main__":
    main()
