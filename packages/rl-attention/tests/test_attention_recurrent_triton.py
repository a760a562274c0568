"""The recurrent Triton kernels: interpreted, compiled ahead of time, and run where there is a GPU.

Triton settles at import whether it interprets, so these tests get processes of their own.
"""

import importlib
import importlib.util
import os
from random import Random
from unittest import mock

import pytest
import torch
from attention_recurrent import KINDS, make_case
from attention_reference import Trees, assert_same_bits, bounds, run_ranks

from rl_attention import Packing
from rl_testing._triton import round_as_a_gpu

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

SMALL = [[1, 1, 1, 2, 2], [1, 1, 1, 3, 4], [1, 1, 1, 3, 5], [1, 1, 1, 6], [7]]
LONG = [[1] * 66 + [2] * 3, [1] * 66 + [3]]


def kernels_of_cuda():
    """Send CPU tensors to the Triton kernels too."""

    def choose(operation, _):
        return importlib.import_module(f"rl_attention._recurrent.{operation}.cuda")

    return [
        mock.patch(f"rl_attention._recurrent.{operation}.api.kernels_for", choose)
        for operation in ("scan", "convolution")
    ]


def check_bits(device, samples, sizes, dtype):
    os.environ["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"
    if device == "cpu":
        round_as_a_gpu()
    trees = Trees(samples)
    packing = Packing(bounds(trees.lengths), subtree_ends=trees.ends)
    for kind in KINDS:
        case = make_case(kind, packing.tokens, **sizes).to(dtype)
        first_rows = case.rows(slice(5))
        expected = [*case.run(packing), first_rows.run([0, 3, 5])[0]]
        scan, convolution = kernels_of_cuda()
        with scan, convolution:
            found = [*case.to(device).run(packing), first_rows.to(device).decode([3, 2], Random(3))]
        assert_same_bits([x.cpu() for x in found], expected, kind)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("samples", "sizes", "dtype"),
    [
        (SMALL, {"groups": 1, "key_dim": 7, "value_dim": 6}, torch.float32),
        pytest.param(
            SMALL,
            {"key_dim": 33, "value_dim": 35, "size": 1},
            torch.float32,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            LONG,
            {"groups": 1, "members": 1, "key_dim": 8, "value_dim": 8},
            torch.bfloat16,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_trees_and_decoding_have_the_cpu_s_bits(device, samples, sizes, dtype):
    run_ranks(check_bits, 1, args=[device, samples, sizes, dtype], timeout=300)


def compile_kernels(capability, sizes):
    """Compile each kernel for the arguments that it is really launched with."""
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.compiler import GPUTarget

    types = {torch.float32: "*fp32", torch.int32: "*i32", int: "i32", float: "fp32"}
    compiled = {}

    def compile_only(kernel, grid, *arguments, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: x for name, x in given.items() if x is None}
        signature = {
            name: "constexpr" if name in constants else types[getattr(x, "dtype", type(x))]
            for name, x in (given | constants).items()
        }
        compiled[kernel.__name__] = triton.compile(
            triton.compiler.ASTSource(kernel, signature, constants),
            target=GPUTarget("cuda", capability, 32),
            options={"enable_fp_fusion": False},
        ).asm["cubin"]

    scan, convolution = kernels_of_cuda()
    with mock.patch("rl_attention._recurrent.cuda_tools.launch", compile_only), scan, convolution:
        for kind in KINDS:
            make_case(kind, 2, **sizes).run([0, 2])
    return {name: len(code) for name, code in compiled.items()}


@pytest.mark.parametrize(
    ("capability", "sizes"),
    [
        (90, {"key_dim": 8, "value_dim": 8}),
        pytest.param(80, {"key_dim": 128, "value_dim": 128, "size": 1}, marks=pytest.mark.slow),
    ],
)
def test_kernels_compile(capability, sizes, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    [sizes] = run_ranks(compile_kernels, 1, args=[capability, sizes], timeout=300)
    assert len(sizes) == 10
    assert all(sizes.values())
