"""ExactSum on one thread, beside the order-dependent sums that it replaces."""

import time

import torch
import torch.distributed as dist

from rl_detcollective import ExactSum
from rl_testing import run_ranks


def best_nanoseconds(calls: dict, size: int, rounds: int = 9) -> dict[str, float]:
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            dist.barrier()
            started = time.perf_counter()
            call()
            best[name] = min(best[name], (time.perf_counter() - started) * 1e9 / size)
    return best


def on_one_rank() -> dict[str, float]:
    tokens, rows, columns = 256, 4096, 4096
    grad, inputs = torch.randn(tokens, rows), torch.randn(tokens, columns)
    term = grad.T @ inputs
    total, plain = ExactSum(term.shape), torch.zeros_like(term)
    calls = {
        "float32 add_": lambda: plain.add_(term),
        f"making the term from {tokens} tokens": lambda: torch.mm(grad.T, inputs, out=term),
        "zero_": total.zero_,
        "first add": lambda: total.add(term),
        "add": lambda: total.add(term),
        "value": lambda: total.value(out=plain),
    }
    return best_nanoseconds(calls, term.numel())


def on_two_ranks() -> dict[str, float]:
    term = torch.randn(1 << 23)
    total = ExactSum(term.shape).add(term)
    calls = {
        "gloo's float32 all-reduce": lambda: dist.all_reduce(term),
        "all_reduce": total.all_reduce,
        "reduce_scatter": total.reduce_scatter,
    }
    return best_nanoseconds(calls, term.numel())


def main() -> None:
    for measure, ranks in (on_one_rank, 1), (on_two_ranks, 2):
        times = run_ranks(measure, ranks)[0]
        baseline = next(iter(times.values()))
        print(f"{f'{ranks} rank(s)':<36}{'ns an element':>14}{'against the first':>19}")
        for name, nanoseconds in times.items():
            print(f"{name:<36}{nanoseconds:>14.2f}{nanoseconds / baseline:>18.2f}x")


if __name__ == "__main__":
    main()
