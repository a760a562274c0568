"""The Triton kernels: interpreted, compiled ahead of time, and run where there is a GPU.

Triton settles at import whether it interprets, so those tests get processes of their own.
"""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from attention_reference import (
    MASKS,
    assert_close,
    assert_same_bits,
    bounds,
    differentiate,
    inputs,
    oracle,
    shard,
)

from rl_attention import _triton, attention
from rl_testing import run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

LENGTHS = [1, 0, 70, 5]


def on_triton(tensors, *args, **options):
    return differentiate(attention, tensors, *args, backend="triton", **options)


def choose_device(device):
    os.environ["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"
    return device


def check_values(device):
    choose_device(device)
    cases = [(LENGTHS, (2, 1, 16), torch.float32, mask) for mask in MASKS]
    cases += [
        ([3, 40], (4, 2, 24), torch.float32, {"scale": -0.4}),
        ([40], (1, 1, 8), torch.float32, {"window": 1}),
        ([100], (1, 1, 16), torch.float32, {"causal": False, "window": 63}),
        ([140, 1], (2, 1, 64), torch.bfloat16, {}),
        ([140, 1], (1, 1, 128), torch.float16, {"causal": False, "window": 70}),
    ]
    for lengths, heads, dtype, options in cases:
        tensors = inputs(lengths, *heads, dtype=dtype, device=device)
        got = on_triton(tensors, bounds(lengths), **options)
        assert_close(got, oracle(tensors, lengths, **options), (heads, dtype, options))

    tensors = inputs(LENGTHS, 2, 1, device=device)
    clean = on_triton(tensors, bounds(LENGTHS), causal=False)
    views = torch.cat(tensors, 1).split([2, 1, 1, 2], 1)
    assert_same_bits(on_triton(views, bounds(LENGTHS), causal=False), clean)
    for view in views:
        view[:1] = view[71:] = torch.nan
    poisoned = on_triton(views, bounds(LENGTHS), causal=False)
    assert_same_bits([x[1:71] for x in poisoned], [x[1:71] for x in clean])


def check_context_parallelism(device):
    choose_device(device)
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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_values_views_and_isolation(device):
    run_ranks(check_values, 1, args=[device], timeout=300)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda(2))])
def test_context_parallelism_and_exact_bits(device):
    backend = "gloo" if device == "cpu" else "nccl"
    run_ranks(check_context_parallelism, 2, args=[device], timeout=300, backend=backend)


def compile_kernels(capability, dtype, head_dim):
    """Each kernel's bytes of machine code and of shared memory."""
    choose_device("cuda")
    import triton
    from triton.backends.compiler import GPUTarget

    element = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"}[dtype]
    types = dict.fromkeys(["q", "k", "v", "out", "d_out", "dq"], element)
    types |= dict.fromkeys(["lse", "delta", "dk", "dv"], "*fp32")
    types |= {"jobs": "*i32", "scale": "fp32"}
    sizes = {}
    for name in ("forward", "row_dots", "query_grads", "key_grads"):
        kernel = getattr(_triton._kernels(), name)
        options = _triton.launch_options(name, dtype, head_dim) | {"ADD": True}
        constants = {arg: options[arg] for arg in kernel.arg_names if arg in options}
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
            options={key: value for key, value in options.items() if key.startswith("num_")},
        )
        sizes[name] = len(compiled.asm["cubin"]), compiled.metadata.shared
    return sizes


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"),
    [(80, torch.bfloat16, 128), (90, torch.bfloat16, 128), (80, torch.float32, 8)],
)
def test_kernels_compile(capability, dtype, head_dim, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    [sizes] = run_ranks(compile_kernels, 1, args=[capability, dtype, head_dim], timeout=200)
    assert len(sizes) == 4
    assert all(code > 0 and shared <= 99 * 1024 for code, shared in sizes.values()), sizes


def refuse_cpu_tensors():
    choose_device("cuda")
    with pytest.raises(ValueError, match=r"needs a GPU.*TRITON_INTERPRET"):
        on_triton(inputs([2]), [0, 2])
    with pytest.raises(ValueError, match="head_dim up to 256"):
        on_triton(inputs([2], head_dim=257), [0, 2])


def test_refusals_give_their_reason():
    run_ranks(refuse_cpu_tensors, 1, timeout=60)
