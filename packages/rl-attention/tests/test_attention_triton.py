"""The Triton kernels: interpreted, compiled ahead of time, and run where there is a GPU.

Triton settles at import whether it interprets, so those tests get processes of their own.
"""

import importlib.util
import os
from random import Random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from attention_reference import (
    MASKS,
    Trees,
    assert_close,
    assert_same_bits,
    bounds,
    dense,
    differentiate,
    generate,
    inputs,
    oracle,
    run_ranks,
    shard,
)

from rl_attention import CacheStep, KVCache, Packing, attention, cached_attention
from rl_testing._triton import round_as_a_gpu

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

LENGTHS = [1, 0, 70, 5]
# A trunk that ends inside a step, a deep branch before a shallow one, and a second root.
TREES = [[1] * 35 + [0] * 40, [1] * 35 + [2] * 3, [1, 3], [4] * 2]


def on_triton(tensors, *args, **options):
    return differentiate(attention, tensors, *args, backend="triton", **options)


def choose_device(device):
    os.environ["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"
    return device


def check_values(device, cases):
    for lengths, heads, dtype, options in cases:
        tensors = inputs(lengths, *heads, dtype=dtype, device=device)
        got = on_triton(tensors, bounds(lengths), **options)
        assert_close(got, oracle(tensors, lengths, **options), (heads, dtype, options))


def check_many_values(device):
    cases = [(LENGTHS, (2, 1, 16), torch.float32, mask) for mask in MASKS]
    cases += [
        ([3, 40], (4, 2, 24), torch.float32, {"scale": -0.4}),
        ([40], (1, 1, 8), torch.float32, {"window": 1}),
        ([100], (1, 1, 16), torch.float32, {"causal": False, "window": 63}),
        ([140, 1], (2, 1, 64), torch.bfloat16, {}),
        ([140, 1], (1, 1, 128), torch.float16, {"causal": False, "window": 70}),
        ([3], (66, 1, 8), torch.float32, {}),
    ]
    check_values(device, cases)


def check_views_and_isolation(device):
    check_values(device, [([70], (1, 1, 24), torch.float32, {"causal": False, "window": 63})])
    lengths = [1, 0, 9, 5]
    tensors = inputs(lengths, 2, 1, device=device)
    clean = on_triton(tensors, bounds(lengths), causal=False)
    views = torch.cat(tensors, 1).split([2, 1, 1, 2], 1)
    for view in views:
        view[:1] = view[10:] = torch.nan
    poisoned = on_triton(views, bounds(lengths), causal=False)
    assert_same_bits([x[1:10] for x in poisoned], [x[1:10] for x in clean])


def check_trees_and_the_cache(device):
    trees = Trees(TREES)
    packing = Packing(bounds(trees.lengths), subtree_ends=trees.ends)
    for dtype, heads, window in ((torch.float32, (1, 1), 6), (torch.bfloat16, (3, 1), None)):
        tensors = inputs(trees.lengths, *heads, dtype=dtype, device=device)
        got = on_triton(tensors, packing, window=window)
        assert_close(got, trees.oracle(tensors, window=window), dtype)
        samples, options = (
            [x[trees.rows] for x in tensors[:3]],
            {"backend": "triton", "window": window},
        )
        plain = attention(*samples, bounds(trees.sample_lengths), **options)
        decoded = generate(*samples, trees.sample_lengths, Random(0), **options)
        assert_same_bits([got[0][trees.rows], decoded], [plain, plain], dtype)


def check_samples_across_ranks(device):
    group, lengths = dist.group.WORLD, [1, 0, 90]
    tensors = inputs(lengths, 2, 1, device=device)
    for kind, mask in (("zigzag", MASKS[0]), ("zigzag", MASKS[3]), ("last rank only", MASKS[2])):
        rows, edges, positions = shard(lengths, kind, 2, group.rank(), unit=12)
        own, options = [x[rows] for x in tensors], {"positions": positions, "group": group, **mask}
        expected = [x[rows] for x in oracle(tensors, lengths, **mask)]
        assert_close(on_triton(own, edges, **options), expected, (kind, mask))
        whole = on_triton(tensors, bounds(lengths), exact_chunk=12, **mask)
        exact = on_triton(own, edges, exact_chunk=12, **options)
        assert_close(exact, expected, (kind, mask))
        assert_same_bits(exact, [x[rows] for x in whole], (kind, mask))


def check_trees_across_ranks(device):
    group, trees = dist.group.WORLD, Trees(TREES)
    tensors = inputs(trees.lengths, 1, 1, device=device)
    rows, edges, positions = shard(trees.lengths, "zigzag", 2, group.rank())
    packing = Packing(edges, positions=positions, group=group, subtree_ends=trees.ends)
    uncut = Packing(bounds(trees.lengths), subtree_ends=trees.ends)
    own, expected = (
        [x[rows] for x in tensors],
        [x[rows] for x in on_triton(tensors, uncut, window=40)],
    )
    assert_close(on_triton(own, packing, window=40), expected)
    assert_same_bits(on_triton(own, packing, window=40, exact_chunk=1), expected)


def check_float32_has_the_cpu_s_bits(device):
    """With a window across two parts of keys, a padded head, several heads a group, and a tree."""
    trees = Trees(TREES)
    for lengths, heads, ends, window in (
        ([530], (1, 1, 8), None, 20),
        (trees.lengths, (3, 1, 24), trees.ends, None),
    ):
        tensors = inputs(lengths, *heads)
        packing = Packing(bounds(lengths), subtree_ends=ends)
        found = on_triton([x.to(device) for x in tensors], packing, window=window)
        expected = differentiate(attention, tensors, packing, backend="numba", window=window)
        assert_same_bits([x.cpu() for x in found], expected, heads)


def check_split_keys(device, cases=((torch.bfloat16, None, True), (torch.float32, 520, True))):
    """The last tokens of a sequence of three parts, beside a short one and a row of padding."""
    from rl_attention._gpu import launch

    torch.use_deterministic_algorithms(True)  # so that a slot that nobody wrote holds NaN
    lengths, new = [1030, 5], [1028, 1029, 1034]
    step = CacheStep.refillable(4, 65, 16, 66, device)
    step.refill([range(65), [65]], [1028, 4], [2, 1])
    for dtype, window, has_sinks in cases:
        q, k, v, _ = inputs(lengths, 2, 1, 24, dtype=dtype)
        sinks = torch.tensor([4.0, -1.0]) if has_sinks else None
        cache = KVCache(1, 67, 16, 1, 24, dtype=dtype, device=device, backend="triton")
        for stored, x in zip(cache._layers[0], (k, v), strict=True):
            stored[:1030], stored[1040:1045] = x.to(device).split(lengths)
        found = []
        # One program for all parts, as in training; two workers for three parts; one for each.
        for few, kernels in (0, 1), (4, 2), (512, 2):
            with (
                mock.patch.object(launch, "_FEW_PROGRAMS", few),
                mock.patch.object(launch, "_launch", side_effect=launch._launch) as launched,
            ):
                rows = [x[[*new, 0]].to(device) for x in (q, k, v)]
                options = {"window": window, "sinks": sinks.to(device) if has_sinks else None}
                found.append(cached_attention(*rows, cache, 0, step, **options)[:3].cpu())
            assert launched.call_count == kernels + bool(few and dtype == torch.float32)
        assert_same_bits(found[1:], found[:1] * 2, dtype)
        on_cpu = attention(q, k, v, bounds(lengths), window=window, sinks=sinks, backend="numba")
        if dtype == torch.float32:
            assert_same_bits(found[:1], [on_cpu[new]])
        assert_close(found[:1], [on_cpu[new].double()], dtype)
        if not has_sinks:
            doubles = [x.double() for x in (q, k, v)]
            assert_close(found[:1], [dense(*doubles, lengths, window=window)[new]], dtype)


def check_more_split_keys(device):
    check_split_keys(device, [(torch.float32, None, False), (torch.bfloat16, 520, False)])


def run_check(check, device):
    if choose_device(device) == "cpu":
        round_as_a_gpu()
    check(device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "check",
    [
        check_views_and_isolation,
        check_trees_and_the_cache,
        check_float32_has_the_cpu_s_bits,
        check_split_keys,
        pytest.param(check_more_split_keys, marks=pytest.mark.slow),
        pytest.param(check_many_values, marks=pytest.mark.slow),
    ],
)
def test_one_rank(check, device):
    run_ranks(run_check, 1, args=[check, device], timeout=300)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda(2))])
@pytest.mark.parametrize(
    "check",
    [check_trees_across_ranks, pytest.param(check_samples_across_ranks, marks=pytest.mark.slow)],
)
def test_context_parallelism_and_exact_bits(check, device):
    backend = "gloo" if device == "cpu" else "nccl"
    run_ranks(run_check, 2, args=[check, device], timeout=300, backend=backend)


def compile_kernels(capability, dtype, head_dim):
    """Each kernel's bytes of machine code and of shared memory."""
    choose_device("cuda")
    import triton
    from triton.backends.compiler import GPUTarget

    from rl_attention._gpu import kernels, launch

    element = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"}[dtype]
    types = dict.fromkeys(["q", "k", "v", "out", "d_out", "dq", "dk", "dv", "sinks"], element)
    types |= dict.fromkeys(["blocks", "table", "key_rows", "steps", "facts"], "*i32")
    types |= {"stats": "*fp32", "delta": "*fp32", "d_sinks": "*fp32", "scale": "fp32"}
    sizes = {}
    for variant in ("forward", "forward cached", "row_dots", "query_grads", "key_grads"):
        name, *cached = variant.split()
        name += "_float32" * (name == "forward" and dtype == torch.float32)
        kernel = getattr(kernels, name)
        options = launch.launch_options(name, dtype, head_dim, head_dim, capability // 10)
        given = {"PAGE": 16, "key_rows": None, "stats": None} if cached else {"PAGE": 64}
        given |= {"sinks": None} if cached else {"MEMBERS": 4}
        constants = {arg: x for arg, x in (options | given).items() if arg in kernel.arg_names}
        signature = {
            arg: "constexpr" if arg in constants else types.get(arg, "i32")
            for arg in kernel.arg_names
        }
        # As at run time, where aligned pointers and strides turn on the pipelined loads.
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, arg in enumerate(kernel.arg_names)
            if signature[arg].startswith("*") or arg.endswith(("_token", "_head"))
        }
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, signature, constants, aligned),
            target=GPUTarget("cuda", capability, 32),
            options={key: value for key, value in options.items() if key.islower()},
        )
        sizes[variant] = len(compiled.asm["cubin"]), compiled.metadata.shared
    return sizes


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"),
    [
        (80, torch.bfloat16, 128),
        (90, torch.bfloat16, 16),
        pytest.param(90, torch.bfloat16, 128, marks=pytest.mark.slow),
        pytest.param(80, torch.float16, 256, marks=pytest.mark.slow),
        pytest.param(80, torch.bfloat16, 512, marks=pytest.mark.slow),
        pytest.param(80, torch.float32, 8, marks=pytest.mark.slow),
        pytest.param(90, torch.float32, 128, marks=pytest.mark.slow),
    ],
)
def test_kernels_compile(capability, dtype, head_dim, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    [sizes] = run_ranks(compile_kernels, 1, args=[capability, dtype, head_dim], timeout=200)
    assert len(sizes) == 5
    room = {80: 99, 90: 227}[capability] * 1024
    assert all(code > 0 and shared <= room for code, shared in sizes.values()), sizes


def refuse_cpu_tensors():
    choose_device("cuda")
    with pytest.raises(ValueError, match=r"needs a GPU.*TRITON_INTERPRET"):
        on_triton(inputs([2]), [0, 2])
    with pytest.raises(ValueError, match="head_dim up to 512"):
        on_triton(inputs([2], head_dim=513), [0, 2])


def test_refusals_give_their_reason():
    run_ranks(refuse_cpu_tensors, 1, timeout=60)
