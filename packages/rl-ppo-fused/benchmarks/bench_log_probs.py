"""`log_probs` with entropy, forward and backward, beside the least that memory allows."""

import argparse

import torch
from ppo_bench_timing import COMMON, DEVICE, HAS_LIGER, ON_GPU, QUICK, best_times, machine, size

import rl_ppo_fused


def plain(logits, targets):
    log_softmax = logits.float().log_softmax(-1)
    entropy = -(log_softmax.exp() * log_softmax).sum(-1)
    return log_softmax.gather(-1, targets[:, None])[:, 0], entropy


def compare(tokens, vocab, dtype, rounds, compile_too):
    logits = (3 * torch.randn(tokens, vocab, device=DEVICE)).to(dtype).requires_grad_()
    targets = torch.randint(vocab, (tokens,), device=DEVICE)
    upstream = torch.randn(2, tokens, device=DEVICE).unbind()
    buffer, scratch = torch.zeros_like(logits), logits.detach().clone().requires_grad_()
    kept = rl_ppo_fused.KeptIds(
        torch.randint(vocab, (50 * tokens,), device=DEVICE),
        50 * torch.arange(tokens + 1, device=DEVICE),
    )
    mask = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, kept.ids.view(tokens, -1), True)

    def step(function, logits=logits, **options):
        return lambda: torch.autograd.grad(function(logits, targets, **options), logits, upstream)

    contestants = {
        "log_probs": step(rl_ppo_fused.log_probs, entropy=True),
        "  overwriting the logits": step(
            rl_ppo_fused.log_probs, scratch, entropy=True, overwrite_logits=True
        ),
        "  with a dense mask": step(rl_ppo_fused.log_probs, entropy=True, keep_mask=mask),
        "  with 50 kept ids": step(rl_ppo_fused.log_probs, entropy=True, keep_mask=kept),
        "  with a soft cap": step(rl_ppo_fused.log_probs, entropy=True, soft_cap=30.0),
        "floor: a sum and a copy": lambda: (logits.detach().sum(), buffer.copy_(logits.detach())),
    }
    if compile_too:
        torch.compiler.reset()  # a compiled kernel keeps the thread count it was compiled for
        contestants["torch.compile"] = step(torch.compile(plain))
    if HAS_LIGER:
        from liger_kernel.transformers import LigerCrossEntropyLoss

        liger = LigerCrossEntropyLoss(reduction="none")  # it overwrites its input too
        contestants["Liger, without entropy"] = lambda: torch.autograd.grad(
            liger(scratch, targets), scratch, upstream[0]
        )

    times = best_times(contestants, rounds)
    print(f"\n{tokens} x {vocab}, {dtype}, {machine()}, {rl_ppo_fused.kernel_name(DEVICE)} kernels")
    for name, seconds in times.items():
        print(f"  {name:<26}{seconds * 1e3:9.2f} ms{seconds / times['log_probs']:7.2f} x")
    floor = times["floor: a sum and a copy"]
    print(
        f"  log_probs takes {times['log_probs'] / floor:.2f} x the floor, for the same bytes: "
        f"{3 * logits.nbytes / times['log_probs'] / 1e9:.0f} GB/s "
        f"against {3 * logits.nbytes / floor / 1e9:.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[COMMON])
    parser.add_argument("--tokens", type=int, default=size(8, 256, 8192))
    parser.add_argument("--vocab", type=int, default=size(2048, 151_936, 151_936))
    parser.add_argument("--rounds", type=int, default=size(1, 5, 5))
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--no-compile", action="store_true", default=QUICK)
    options = parser.parse_args()
    for threads in options.threads:
        torch.set_num_threads(threads)
        for dtype in (torch.float32, torch.bfloat16):
            compare(options.tokens, options.vocab, dtype, options.rounds, not options.no_compile)
    if ON_GPU and not HAS_LIGER:
        print("\nInstall liger-kernel to compare with it.")


if __name__ == "__main__":
    main()
