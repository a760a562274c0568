"""`log_probs` with entropy, forward and backward, into a fresh gradient each call."""

import argparse

import torch
from ppo_bench_timing import DEVICE, HAS_LIGER, ON_GPU, best_times

import rl_ppo_fused


def plain(logits, targets):
    log_softmax = logits.float().log_softmax(-1)
    entropy = -(log_softmax.exp() * log_softmax).sum(-1)
    return log_softmax.gather(-1, targets[:, None])[:, 0], entropy


def compare(tokens, vocab, dtype, rounds):
    logits = (3 * torch.randn(tokens, vocab, device=DEVICE)).to(dtype).requires_grad_()
    targets = torch.randint(vocab, (tokens,), device=DEVICE)
    upstream = torch.randn(2, tokens, device=DEVICE).unbind()
    buffer = torch.zeros_like(logits)
    kept = rl_ppo_fused.KeptIds(
        torch.randint(vocab, (50 * tokens,), device=DEVICE),
        50 * torch.arange(tokens + 1, device=DEVICE),
    )
    mask = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, kept.ids.view(tokens, -1), True)
    torch.compiler.reset()  # a compiled kernel keeps the thread count it was compiled for
    compiled = torch.compile(plain)

    def step(function, **options):
        return lambda: torch.autograd.grad(function(logits, targets, **options), logits, upstream)

    contestants = {
        "log_probs": step(rl_ppo_fused.log_probs, entropy=True),
        "  with a dense mask": step(rl_ppo_fused.log_probs, entropy=True, keep_mask=mask),
        "  with 50 kept ids": step(rl_ppo_fused.log_probs, entropy=True, keep_mask=kept),
        "torch.compile": step(compiled),
        "floor: a sum and a copy": lambda: (logits.detach().sum(), buffer.copy_(logits.detach())),
    }
    if HAS_LIGER:
        from liger_kernel.transformers import LigerCrossEntropyLoss

        # Liger writes its gradient over its input, so it gets a tensor of its own.
        scratch, liger = (
            logits.detach().clone().requires_grad_(),
            LigerCrossEntropyLoss(reduction="none"),
        )
        contestants["Liger, without entropy"] = lambda: torch.autograd.grad(
            liger(scratch, targets), scratch, upstream[0]
        )

    times = best_times(contestants, rounds)
    where = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} thread(s)"
    print(f"\n{tokens} x {vocab}, {dtype}, {where}, {rl_ppo_fused.kernel_name(DEVICE)} kernels")
    for name, seconds in times.items():
        print(f"  {name:<26}{seconds * 1e3:9.2f} ms{seconds / times['log_probs']:7.2f} x")
    floor = times["floor: a sum and a copy"]
    print(
        f"  log_probs takes {times['log_probs'] / floor:.2f} x the floor, for the same bytes: "
        f"{3 * logits.nbytes / times['log_probs'] / 1e9:.0f} GB/s "
        f"against {3 * logits.nbytes / floor / 1e9:.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192 if ON_GPU else 512)
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for threads in [1] if ON_GPU else [1, 2]:
        torch.set_num_threads(threads)
        for dtype in (torch.float32, torch.bfloat16):
            compare(options.tokens, options.vocab, dtype, options.rounds)
    if ON_GPU and not HAS_LIGER:
        print("\nInstall liger-kernel to compare with it.")


if __name__ == "__main__":
    main()
