"""The output layer with a PPO loss and an entropy bonus, forward and backward."""

import argparse

import torch
from ppo_bench_timing import (
    COMMON,
    DEVICE,
    HAS_LIGER,
    ON_GPU,
    QUICK,
    best_times,
    machine,
    peak_mib,
    row_product,
    size,
)

import rl_ppo_fused

BARE, BY_ROW = "three bare products", "  with a row-invariant product"


def contestants_for(tokens, width, vocab, dtype, compile_too):
    hidden = torch.randn(tokens, width, device=DEVICE).to(dtype).requires_grad_()
    weight = (torch.randn(vocab, width, device=DEVICE) / width**0.5).to(dtype).requires_grad_()
    targets = torch.randint(vocab, (tokens,), device=DEVICE)
    advantages = torch.randn(tokens, device=DEVICE)
    with torch.no_grad():
        old = rl_ppo_fused.linear_log_probs(hidden, weight, targets).log_probs
    order = rl_ppo_fused.FixedOrder([*range(0, tokens, 256), tokens], leaves=1)

    h, w = hidden.detach(), weight.detach()
    logits, grad_h, grad_w = h.new_zeros(tokens, vocab), torch.zeros_like(h), torch.zeros_like(w)

    def bare():
        torch.mm(h, w.T, out=logits)
        torch.mm(logits, w, out=grad_h)
        torch.mm(logits.T, h, out=grad_w)

    def token_losses(rows, log_probs, entropy):
        policy = rl_ppo_fused.ppo_loss(log_probs, old[rows], advantages[rows]).loss
        return (policy - 0.01 * entropy) / tokens

    def fused(**options):
        return rl_ppo_fused.linear_loss(
            hidden, weight, targets, token_losses, entropy=True, grad_scale=1.0, **options
        ).loss

    def unfused():
        scores = rl_ppo_fused.linear_log_probs(hidden, weight, targets, entropy=True)
        return token_losses(slice(None), *scores).sum()

    def stored():
        log_softmax = (hidden @ weight.T).float().log_softmax(-1)
        entropy = -(log_softmax.exp() * log_softmax).sum(-1)
        return token_losses(
            slice(None), log_softmax.gather(1, targets[:, None])[:, 0], entropy
        ).sum()

    def cross_entropy():
        return torch.nn.functional.cross_entropy(hidden @ weight.T, targets)

    def step(loss, **options):
        return lambda: torch.autograd.grad(loss(**options), (hidden, weight), allow_unused=True)

    contestants = {
        BARE: bare,
        "linear_loss": step(fused),
        "  in a fixed order": step(fused, order=order),
    }
    if product := row_product():
        total = torch.zeros_like(weight, dtype=torch.float32)

        def add(grad_logits, hidden, _bounds):
            if hidden.dtype == total.dtype:
                total.addmm_(grad_logits.T, hidden)
            else:
                total.add_(product(grad_logits.T, hidden))

        by_row = rl_ppo_fused.FixedOrder(order.chunks, 1, product=product, add_weight_product=add)
        contestants[BY_ROW] = step(fused, order=by_row)
    contestants["linear_log_probs"] = step(unfused)
    contestants["plain torch, logits stored"] = step(stored)
    contestants["  cross entropy only"] = step(cross_entropy)
    if compile_too and (ON_GPU or dtype == torch.float32):
        contestants["torch.compile, logits stored"] = step(torch.compile(stored))
    if HAS_LIGER:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        contestants["Liger, cross entropy only"] = step(lambda: liger(weight, hidden, targets))
    return contestants, (hidden.nbytes + weight.nbytes) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[COMMON])
    parser.add_argument("--tokens", type=int, default=size(32, 768, 8192))
    parser.add_argument("--width", type=int, default=size(32, 576, 4096))
    parser.add_argument("--vocab", type=int, default=size(2048, 49_152, 151_936))
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="bfloat16" if ON_GPU else "float32"
    )
    parser.add_argument("--rounds", type=int, default=size(1, 3, 3))
    parser.add_argument("--no-compile", action="store_true", default=QUICK)
    options = parser.parse_args()
    shape = options.tokens, options.width, options.vocab
    contestants, gradient_mib = contestants_for(
        *shape, getattr(torch, options.dtype), not options.no_compile
    )
    times = best_times(contestants, options.rounds)
    print(f"{' x '.join(map(str, shape))}, {options.dtype}, {machine()}")
    print("Memory is the peak beyond the inputs and one gradient for each.")
    for name, seconds in times.items():
        memory = ""
        if name not in (BARE, BY_ROW):  # whose gradients are allocated beforehand
            memory = f"{peak_mib(contestants[name]) - gradient_mib:8.0f} MiB"
        print(
            f"  {name:<32}{seconds * 1e3:9.1f} ms{seconds / times[BARE]:7.2f} x{memory}", flush=True
        )


if __name__ == "__main__":
    main()
