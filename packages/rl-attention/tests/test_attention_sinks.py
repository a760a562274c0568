"""Sinks, and values of another width than the keys: in samples, trees, CP and the cache."""

import importlib.util
import os
from random import Random

import pytest
import torch
import torch.distributed as dist
from attention_reference import (
    Trees,
    assert_close,
    assert_same_bits,
    bounds,
    differentiate,
    inputs,
    run_ranks,
    shard,
)

from rl_attention import CacheStep, KVCache, Packing, attention, cached_attention
from rl_testing._triton import round_as_a_gpu

TREES = Trees([[1] * 35 + [0] * 40, [1] * 35 + [2] * 3, [1, 3], [4] * 2])
PACKING = {"subtree_ends": TREES.ends}


def tensors_of(head_dim, value_dim, dtype=torch.float32, trees=TREES):
    """q, k, v, each token's sinks and the output's gradient. The sinks range from none to all."""
    q, k, _, _ = inputs(trees.lengths, 4, 2, head_dim, dtype)
    _, _, v, d_out = inputs(trees.lengths, 4, 2, value_dim, dtype, seed=1)
    sinks = torch.tensor([-torch.inf, 0.5, 3.0, 200.0], dtype=dtype).repeat(len(q), 1)
    return [q, k, v, sinks, d_out]


def ours(q, k, v, sinks, packing, **options):
    return attention(q, k, v, packing, sinks=sinks, **options)


def oracle(tensors, window=None, trees=TREES):
    def sample_by_sample(q, k, v, sinks):
        out = q.new_zeros(*q.shape[:2], v.shape[2])
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        for path in trees.paths:
            behind = torch.arange(len(path))[:, None] - torch.arange(len(path))
            hidden = (behind < 0) | (behind >= (window or len(path)))
            scores = torch.einsum("qhd,khd->hqk", q[path], k[path]) / q.shape[2] ** 0.5
            scores = torch.cat(
                [scores.masked_fill(hidden, -torch.inf), sinks[path].T[..., None]], 2
            )
            out[path] = torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :-1], v[path])
        return out

    return differentiate(sample_by_sample, [x.double() for x in tensors])


def decoded(q, k, v, sinks, backend=None):
    """The first sample, from a cache of NaN: a piece of a prompt, and then token by token."""
    path = TREES.paths[0][:40]
    cache = KVCache(2, 3, 16, *k.shape[1:], dtype=q.dtype, device=q.device, backend=backend)
    cache._memory.fill_(torch.nan)
    outs = []
    for start, count in ((0, 37), (37, 1), (38, 2)):
        step = CacheStep([[2, 0, 1]], [start], [count], 16, q.device)
        qkv = [x[path[start : start + count]] for x in (q, k, v)]
        cached_attention(*qkv, cache, 0, step, sinks=sinks[0] + 1)  # another layer's
        outs.append(cached_attention(*qkv, cache, 1, step, sinks=sinks[0]))
    return path, torch.cat(outs)


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "dtype", "window"),
    [
        (16, 16, torch.float32, None),
        (40, 12, torch.float32, 9),
        (8, 35, torch.float32, None),
        (48, 32, torch.bfloat16, 20),
        pytest.param(24, 16, torch.float64, None, marks=pytest.mark.slow),
    ],
)
def test_values_and_gradients_in_trees_and_the_cache(head_dim, value_dim, dtype, window):
    tensors = tensors_of(head_dim, value_dim, dtype)
    got = differentiate(ours, tensors, Packing(bounds(TREES.lengths), **PACKING), window=window)
    assert_close(got, oracle(tensors, window))
    if window is None and value_dim <= head_dim:
        path, out = decoded(*tensors[:4])
        assert_same_bits([out], [got[0][path]])


def test_narrower_values_have_the_same_bits_in_the_cache():
    q, k, v, sinks, _ = tensors_of(40, 12, torch.bfloat16)
    path, out = decoded(q, k, v, sinks)
    assert_same_bits([out], [attention(q[path], k[path], v[path], [0, 40], sinks=sinks[0])])


def test_a_head_s_sink_gets_the_sum_of_its_tokens_gradients_across_parts_of_keys():
    trees = Trees([Random(0).choices(range(3), k=600)], [[5] * 3])
    tensors = tensors_of(24, 8, trees=trees)
    expected = oracle(tensors, trees=trees)
    tensors[3] = tensors[3][0]
    got = differentiate(ours, tensors, bounds(trees.lengths))
    assert_close(got, [*expected[:4], expected[4].sum(0)])


def check_across_ranks():
    group, tensors = dist.group.WORLD, tensors_of(24, 8)
    rows, edges, positions = shard(TREES.lengths, "zigzag", 2, group.rank())
    packing = Packing(edges, positions=positions, group=group, **PACKING)
    whole = differentiate(ours, tensors, Packing(bounds(TREES.lengths), **PACKING))
    own, expected = [x[rows] for x in tensors], [x[rows] for x in whole]
    assert_close(differentiate(ours, own, packing), expected)
    assert_same_bits(differentiate(ours, own, packing, exact_chunk=1), expected)
    sinks = own[3] if group.rank() else None
    with pytest.raises(ValueError, match="disagree on whether there are sinks"):
        attention(*own[:3], edges, sinks=sinks, positions=positions, group=group)


@pytest.mark.usefixtures("compiled")
def test_context_parallelism_keeps_the_bits():
    run_ranks(check_across_ranks, 2)


def check_triton(device):
    os.environ["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"
    if device == "cpu":
        round_as_a_gpu()
    packing = Packing(bounds(TREES.lengths), **PACKING)
    for dtype in (torch.float32, torch.bfloat16):
        tensors = tensors_of(24, 8, dtype)
        there = [x.to(device) for x in tensors]
        got = [x.cpu() for x in differentiate(ours, there, packing, backend="triton")]
        assert_close(got, oracle(tensors), dtype)
        path, out = decoded(*there[:4], backend="triton")
        assert_same_bits([out.cpu()], [got[0][path]], dtype)
        if dtype == torch.float32:
            assert_same_bits(got, differentiate(ours, tensors, packing))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_triton(device):
    run_ranks(check_triton, 1, args=[device], timeout=300)


def test_what_cannot_be_computed_is_refused():
    q, k, v, sinks, _ = (x[:2] for x in tensors_of(8, 12))
    for error, message, options in (
        (ValueError, r"sinks must be \[heads\] or", {"sinks": sinks[:, :2]}),
        (TypeError, "sinks must be a tensor of floats", {"sinks": [0.0] * 4}),
        (ValueError, "no sinks or unequal widths", {"backend": "sdpa"}),
    ):
        with pytest.raises(error, match=message):
            attention(q, k, v, [0, 2], **options)
    with pytest.raises(ValueError, match="room for values of 8"):
        cached_attention(q, k, v, KVCache(1, 1, 4, 2, 8), 0, CacheStep([[0]], [0], [2], 4))
