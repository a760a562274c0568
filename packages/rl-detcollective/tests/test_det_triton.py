"""The CUDA kernels: interpreted, compiled ahead of time, and run where there is a GPU."""

import importlib.util
import os

import pytest
import torch
from det_reference import FLOATS, HALVES, INTEGERS, assert_same, leaves

from rl_detcollective import ExactSum, tree_sum
from rl_testing import run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def kernels_match_the_cpu(device):
    # Triton settles at import whether it interprets, so this has a process of its own.
    os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
    from rl_detcollective import _triton

    for dtype in FLOATS + INTEGERS:
        for count in (1, 2, 3, 6, 7, 8) if dtype in FLOATS else (5,):
            values = leaves(count, (1100,), dtype)
            if dtype in FLOATS:
                limits = torch.finfo(dtype)
                special = [torch.inf, -torch.nan, -0.0, limits.max, limits.tiny / 4, -torch.inf]
                values[:, :6] = torch.tensor(special, dtype=torch.float64)
                values[0, 5] = torch.inf
            for wide in (False, True) if dtype in HALVES else (False,):
                copies = values.to(device, copy=True)
                _triton.add_tree(list(copies), copies[-1], wide)
                expected = tree_sum(values, accumulate_float32=wide)
                assert_same(copies[-1], expected, (dtype, count, wide))

    scales = 2.0 ** torch.randint(-150, 120, (6, 40, 30), generator=torch.manual_seed(0)).double()
    terms = leaves(6, (40, 30), torch.float64) * scales
    terms[1, 0, :4] = torch.tensor([torch.inf, -torch.inf, torch.nan, torch.inf])
    terms[2, 0, 3] = -1e300
    rows = torch.tensor([7, 2, 39])
    results = []
    for total in (ExactSum((40, 30)), ExactSum((40, 30), device)):
        if results:
            total._kernels = _triton
        x = terms.to(total.device)
        total.add(x[5]).zero_().add_stacked(x[:3]).add(x[3].float())
        total.add(x[4, :5], start=9).add_stacked(x[4:, :3].float(), rows=rows)
        results.append(total.value(out=torch.empty_like(x[0])))
    assert_same(*results)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_kernels_give_the_bits_of_the_cpu(device):
    run_ranks(kernels_match_the_cpu, 1, args=(device,), backend=None)


def compile_kernels(architecture):
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.compiler import GPUTarget

    from rl_detcollective import _triton

    def build(kernel, types, **constants):
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assembly = triton.compile(source, target=GPUTarget("cuda", architecture, 32)).asm
        assert assembly["cubin"]
        assert ".ftz" not in assembly["ptx"]  # flushing subnormals would differ from the CPU

    for kind, leaf, out in [
        ("float32", "*fp32", "*i32"),
        ("float16", "*fp16", "*i16"),
        ("bfloat16", "*i16", "*i16"),
        ("float64", "*fp64", "*i64"),
        ("uint8", "*u8", "*u8"),
    ]:
        types = [(leaf,) * 7, out, "i32"]
        build(_triton.tree_kernel, types, SPAN=8, KIND=kind, WIDE=False, BLOCK=_triton._BLOCK)
    types = ["*u8", "*i64", "*i64", "*fp32", "*i64", "i32", "i32", "i32"]
    build(_triton.bins_kernel, types, BLOCK=_triton._BLOCK)


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_without_a_gpu(architecture):
    run_ranks(compile_kernels, 1, args=(architecture,), backend=None)
