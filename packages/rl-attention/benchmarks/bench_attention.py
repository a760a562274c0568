"""Attention beside PyTorch's own: on packed samples, on a tree and in decoding; and its memory.

With no arguments it runs every section. On a GPU it adds `varlen_attn` and FlashAttention.
"""

from collections.abc import Callable
from functools import partial
from inspect import signature
from itertools import accumulate

import torch
import torch.nn.functional as F
from attention_bench_tools import (
    Setting,
    Step,
    agent_tree,
    dense_mask,
    log_normal,
    run_sections,
    training_step,
)
from torch import Tensor

from rl_attention import CacheStep, KVCache, PackedAttention, Packing, attention, cached_attention


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    tiles = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(*tiles, mask, is_causal=mask is None, enable_gqa=True)
    return out.squeeze(0).transpose(0, 1)


def per_sample(*qkv: Tensor, lengths: list[int]) -> Tensor:
    samples = zip(*(x.split(lengths) for x in qkv), strict=True)
    return torch.cat([sdpa(*sample) for sample in samples])


def gpu_contestants(edges: list[int], longest: int, device: str) -> dict[str, Callable]:
    from torch.nn.attention.varlen import varlen_attn

    bounds = torch.tensor(edges, dtype=torch.int32, device=device)
    sizes, accepted = (bounds, bounds, longest, longest), signature(varlen_attn).parameters
    causal = {"is_causal": True} if "is_causal" in accepted else {"window_size": (-1, 0)}

    def varlen(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if "enable_gqa" in accepted:
            return varlen_attn(q, k, v, *sizes, **causal, enable_gqa=True)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return varlen_attn(q, k, v, *sizes, **causal)

    exact = partial(attention, cu_seqlens=Packing(edges), exact_chunk=256)
    own = partial(attention, cu_seqlens=Packing(edges), backend="triton")
    functions = {"rl-attention, triton": own, "rl-attention, exact": exact, "varlen_attn": varlen}
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return functions
    return functions | {
        "FlashAttention": lambda *x: flash_attn_varlen_func(*x, *sizes, causal=True)
    }


def packed(setting: Setting) -> None:
    batches = [
        (log_normal(32), setting.dtype),
        (log_normal(512, 3.0, 0.5), setting.dtype),
        ([1000], setting.dtype),
        ([4096], setting.dtype),
        *([] if setting.on_gpu else [(log_normal(32), torch.bfloat16)]),
    ]
    for lengths, dtype in [(log_normal(4, 3.0), setting.dtype)] if setting.quick else batches:
        edges, tensors = [0, *accumulate(lengths)], setting.operands(sum(lengths), dtype)
        functions: dict[str, Callable] = {
            "rl-attention": partial(attention, cu_seqlens=Packing(edges)),
            "rl-attention, planning included": partial(attention, cu_seqlens=edges),
            "SDPA, a call a sample": partial(per_sample, lengths=lengths),
        }
        if setting.on_gpu:
            functions |= gpu_contestants(edges, max(lengths), setting.device)
        title = f"{len(lengths)} samples, {sum(lengths)} tokens, longest {max(lengths)}, {dtype}"
        steps = {name: training_step(function, tensors) for name, function in functions.items()}
        setting.race(title, steps, 3)


def tree(setting: Setting) -> None:
    for prompt, episodes in [(16, 1)] if setting.quick else [(224, 4), (224, 16)]:
        ends, paths = agent_tree(prompt, episodes)
        lengths, tensors = [len(path) for path in paths], setting.operands(len(ends))
        ours = partial(attention, cu_seqlens=Packing([0, len(ends)], subtree_ends=ends))
        masked = partial(sdpa, mask=dense_mask(ends, setting.device))
        samples = partial(per_sample, lengths=lengths)
        steps = {
            "rl-attention": training_step(ours, tensors),
            "SDPA, a dense mask": training_step(masked, tensors),
            "SDPA, a call a sample": training_step(samples, setting.operands(sum(lengths))),
        }
        setting.race(f"A tree of {len(ends)} tokens, {sum(lengths)} as samples", steps, 3)


def decoding(setting: Setting) -> None:
    for count, keys in [(2, 20)] if setting.quick else [(64, 100), (1, 1000), (1, 1)]:
        layers = 2 if setting.quick else 16
        title = f"Decoding {count} sequences of {keys} keys, {layers} layers"
        setting.race(title, decoders(setting, layers, count, keys), 15)


def decoders(setting: Setting, layers: int, count: int, keys: int) -> dict[str, Step]:
    pages, place = -(-keys // 16), {"dtype": setting.dtype, "device": setting.device}
    cache = KVCache(layers, count * pages, 16, setting.groups, setting.head_dim, **place)
    tables = torch.randperm(count * pages).view(count, pages).tolist()
    prefill = CacheStep(tables, [0] * count, [keys] * count, 16, setting.device)
    prompts = setting.operands(count * keys)[:3]
    for layer in range(layers):
        cached_attention(*prompts, cache, layer, prefill)
    step = CacheStep(tables, [keys - 1] * count, [1] * count, 16, setting.device)
    q, k, v, _ = setting.operands(count)
    # The best case for SDPA: equal lengths, no pages, no mask, and a group's heads as its rows.
    dense = torch.ones(layers, 2, count, setting.groups, keys, setting.head_dim, **place)
    grouped = q.unflatten(1, (setting.groups, -1))

    def with_sdpa() -> None:
        for stored_k, stored_v in dense:
            stored_k[:, :, -1], stored_v[:, :, -1] = k, v
            F.scaled_dot_product_attention(grouped, stored_k, stored_v)

    return {
        "rl-attention": lambda: [cached_attention(q, k, v, cache, i, step) for i in range(layers)],
        "SDPA on a dense cache": with_sdpa,
        "reading the cache once": dense.sum,
    }


def peak_and_total_bytes(step: Step, setting: Setting) -> tuple[int, int]:
    """What `step` allocates at once and in all, the kernels' scratch space included."""
    if setting.on_gpu:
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


def memory(setting: Setting) -> None:
    print("Peak memory beyond the inputs")
    batches = [[40]] if setting.quick else [log_normal(32), [4096]]
    for lengths in batches:
        tensors, packing = setting.operands(sum(lengths)), Packing([0, *accumulate(lengths)])
        for name, function in (
            ("rl-attention", partial(attention, cu_seqlens=packing)),
            ("SDPA, a call a sample", partial(per_sample, lengths=lengths)),
        ):
            peak, _ = peak_and_total_bytes(training_step(function, tensors), setting)
            batch = f"{len(lengths):3} samples, {packing.tokens} tokens"
            print(f"  {batch}, {name:24}{peak / 2**20:7.1f} MiB")

    width = setting.heads * setting.head_dim
    layer = PackedAttention(width, setting.heads, num_kv_heads=setting.groups)
    layer.to(setting.device, setting.dtype)
    x = torch.randn(packing.tokens, width, dtype=setting.dtype, device=setting.device)

    def allocated(strided: bool) -> int:
        layer.pass_strided_qkv = strided
        return peak_and_total_bytes(lambda: layer(x, packing), setting)[1]

    layer(x, packing)
    print(f"Views save a layer {(allocated(False) - allocated(True)) // len(x)} bytes a token")


if __name__ == "__main__":
    run_sections(__doc__, packed, tree, decoding, memory)
