"""Forward and backward beside PyTorch's own attention; memory; what views save.

With no arguments it runs every section. On a GPU it adds `varlen_attn` and FlashAttention.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl_attention import PackedAttention, Packing, attention, select_backend

HEADS, GROUPS, HEAD_DIM = 9, 3, 64
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32

Step = Callable[[], object]


def log_normal(count: int, mu: float = 5.5, sigma: float = 0.8) -> list[int]:
    draws = torch.empty(count).log_normal_(mu, sigma, generator=torch.Generator().manual_seed(0))
    return draws.ceil().long().tolist()


def operands(
    tokens: int, dtype: torch.dtype, heads=(HEADS, GROUPS), width=HEAD_DIM
) -> list[Tensor]:
    counts = heads[0], heads[1], heads[1], heads[0]
    return [torch.randn(tokens, count, width, dtype=dtype, device=DEVICE) for count in counts]


def training_step(function: Callable[..., Tensor], tensors: list[Tensor]) -> Step:
    qkv = [x.detach().requires_grad_() for x in tensors[:3]]
    return lambda: torch.autograd.grad(function(*qkv), qkv, tensors[3])


def sdpa(*qkv: Tensor) -> Tensor:
    heads_first = (x.transpose(1, 2) for x in qkv)
    out = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def contestants(lengths: list[int], dtype: torch.dtype, padded: bool) -> dict[str, Step]:
    tensors = operands(sum(lengths), dtype)
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)

    def per_sample(*qkv: Tensor) -> Tensor:
        samples = zip(*(x[None].split(lengths, 1) for x in qkv), strict=True)
        return torch.cat([sdpa(*sample) for sample in samples], 1).squeeze(0)

    # Raw boundaries, so that checking and planning are timed too.
    ours = partial(attention, cu_seqlens=bounds)
    functions = {"rl-attention": ours, "SDPA, a call a sample": per_sample}
    if ON_GPU:
        functions |= gpu_contestants(bounds, max(lengths))
    steps = {name: training_step(function, tensors) for name, function in functions.items()}
    if padded:  # Padding is not timed, and a causal mask alone hides it.
        batch = [pad_sequence(list(x.split(lengths)), batch_first=True) for x in tensors]
        steps["SDPA, padded"] = training_step(sdpa, batch)
    return steps


def gpu_contestants(bounds: Tensor, longest: int) -> dict[str, Callable[..., Tensor]]:
    from inspect import signature

    from torch.nn.attention.varlen import varlen_attn

    sizes, accepted = (bounds, bounds, longest, longest), signature(varlen_attn).parameters
    causal = {"is_causal": True} if "is_causal" in accepted else {"window_size": (-1, 0)}

    def varlen(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if "enable_gqa" in accepted:
            return varlen_attn(q, k, v, *sizes, **causal, enable_gqa=True)
        k, v = (x.repeat_interleave(HEADS // GROUPS, 1) for x in (k, v))
        return varlen_attn(q, k, v, *sizes, **causal)

    prepared = partial(attention, cu_seqlens=Packing(bounds))
    functions = {
        "rl-attention, prepared": prepared,
        "rl-attention, prepared, Triton": partial(prepared, backend="triton"),
        "varlen_attn": varlen,
    }
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        print("  FlashAttention is not installed")
    else:
        functions["FlashAttention"] = lambda *x: flash_attn_varlen_func(*x, *sizes, causal=True)
    return functions


def race(title: str, steps: dict[str, Step], rounds: int) -> None:
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(rounds * (10 if ON_GPU else 1)):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            if ON_GPU:
                torch.cuda.synchronize()
            best[name] = min(best[name], time.perf_counter() - start)
    print(title)
    first = next(iter(best.values()))
    for name, seconds in best.items():
        print(f"  {name:32}{seconds * 1e3:9.1f} ms {seconds / first:6.2f}x", flush=True)


def speed() -> None:
    lengths = log_normal(32)
    title = f"32 log-normal lengths ({sum(lengths)} tokens, longest {max(lengths)})"
    race(title, contestants(lengths, DTYPE, padded=True), 7)
    short = log_normal(512, 3.0, 0.5)
    race(f"512 short samples ({sum(short)} tokens)", contestants(short, DTYPE, padded=False), 7)
    race("One sample of 4096", contestants([4096], DTYPE, padded=False), 3)
    if not ON_GPU:
        race(f"{title}, bfloat16", contestants(lengths, torch.bfloat16, padded=False), 2)


def peak_and_total_bytes(step: Step) -> tuple[int, int]:
    """What `step` allocates at once and in all, the kernels' scratch space included."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        total = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
        return torch.cuda.max_memory_allocated() - before, total
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(accumulate(changes)), sum(size for size in changes if size > 0)


def memory() -> None:
    print("Peak memory beyond the inputs")
    pool = list(accumulate(log_normal(400)))
    for tokens in (4096, 40960):
        bounds = [0, *(edge for edge in pool if edge < tokens), tokens]
        for name, edges, tensors in (
            ("log-normal lengths", bounds, operands(tokens, DTYPE)),
            ("one sample, one head of 16", [0, tokens], operands(tokens, DTYPE, (1, 1), 16)),
        ):
            step = training_step(partial(attention, cu_seqlens=edges), tensors)
            peak, _ = peak_and_total_bytes(step)
            print(
                f"  {tokens:6} tokens, {name:28}{peak / 2**20:7.1f} MiB {peak // tokens:6} B/token"
            )


def views() -> None:
    lengths = log_normal(32)
    packing = Packing([0, *accumulate(lengths)])
    layer = PackedAttention(HEADS * HEAD_DIM, HEADS, num_kv_heads=GROUPS).to(DEVICE, DTYPE)
    x = torch.randn(packing.tokens, HEADS * HEAD_DIM, dtype=DTYPE, device=DEVICE)

    def allocated(strided: bool) -> int:
        layer.pass_strided_qkv = strided
        return peak_and_total_bytes(lambda: layer(x, packing))[1]

    layer(x, packing)
    saved = allocated(False) - allocated(True)
    print(f"Views save a layer {saved / 2**20:.1f} MiB of copies, {saved // len(x)} B/token")


def main() -> None:
    sections = {"speed": speed, "memory": memory, "views": views}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=sections)
    chosen = parser.parse_args().section
    backend = select_backend(operands(1, DTYPE)[0]).name
    print(f"{DEVICE}, {torch.get_num_threads()} threads, {DTYPE}, back end {backend}")
    for name in [chosen] if chosen else sections:
        sections[name]()


if __name__ == "__main__":
    main()
