"""All-reduces of lists and transposes beside gloo's, and `tree_sum` beside `torch.sum`."""

import argparse
import functools

import torch
import torch.distributed as dist
from detcollective_bench_tools import best_times, best_times_of_ranks

from rl_detcollective import DeterministicCollective, tree_sum
from rl_testing import run_ranks


def through_one_tensor(tensors):
    """What a list takes with gloo. Vectors need no reshaping, so they are spared it."""
    are_vectors = tensors[0].dim() == 1
    flat = torch.cat(tensors) if are_vectors else torch._utils._flatten_dense_tensors(tensors)
    dist.all_reduce(flat)
    if are_vectors:
        torch._foreach_copy_(tensors, flat.split(len(tensors[0])))
    else:
        torch._foreach_copy_(tensors, torch._utils._unflatten_dense_tensors(flat, tensors))


def all_reduces(count, rounds):
    cases = {
        f"{count // 10} vectors of 33": [torch.zeros(33) for _ in range(count // 10)],
        f"{count} vectors of 33": [torch.zeros(33) for _ in range(count)],
        f"{count} matrices of 8 x 16": [torch.zeros(8, 16) for _ in range(count)],
        f"{count // 10} matrices of 96 x 576": [torch.zeros(96, 576) for _ in range(count // 10)],
        f"the transpose of {count} x 2000": torch.zeros(count, 2000).T,
    }
    rows = []
    with DeterministicCollective() as shared, DeterministicCollective(shared_memory=False) as plain:
        for name, x in cases.items():
            stock = through_one_tensor if isinstance(x, list) else dist.all_reduce
            calls = [functools.partial(c.all_reduce, x, out=x) for c in (shared, plain)]
            calls.append(functools.partial(stock, x))
            *ours, gloo = best_times_of_ranks(calls, rounds, repeats=4)
            ratios = " | ".join(f"{gloo / seconds:.2f}x" for seconds in ours)
            rows.append(f"| {name} | {gloo * 1e3:.2f} ms | {ratios} |")
    return rows


def tree_sums(sizes, rounds):
    for count, size, dtype in sizes:
        leaves = torch.randn(count, size).to(dtype)
        calls = functools.partial(leaves.sum, 0), functools.partial(tree_sum, leaves)
        theirs, ours = best_times(calls, "cpu", rounds)
        yield f"| {count} of {size} | {dtype} | {theirs * 1e3:.3f} ms | {theirs / ours:.2f}x |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    options = parser.parse_args()
    count = 10 if options.quick else 1000
    print("| in place | gloo | shared memory | without shared memory |\n| --- | --- | --- | --- |")
    print(*run_ranks(all_reduces, 2, args=(count, options.rounds))[0], sep="\n")
    sizes = [(8, scale * count, torch.float32) for scale in (100, 1000, 10_000)]
    sizes += [(8, 1000 * count, torch.bfloat16), (count, 16, torch.float32)]
    print("\n| leaves | dtype | torch.sum | speed-up |\n| --- | --- | --- | --- |")
    print(*tree_sums(sizes, options.rounds), sep="\n")


if __name__ == "__main__":
    main()
