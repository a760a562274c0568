"""The CUDA kernels: interpreted, compiled ahead of time, and run where there is a GPU."""

import importlib.util
import os

import pytest
import torch
from det_reference import FLOATS, HALVES, INTEGERS, assert_same, leaves

from rl_detcollective import ExactSum, matmul, tree_sum
from rl_testing import run_ranks
from rl_testing._triton import round_as_a_gpu

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def kernels_match_the_cpu(device):
    # Triton settles at import whether it interprets, so this has a process of its own.
    os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
    round_as_a_gpu()
    from rl_detcollective._tree import cuda as cuda_tree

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
                cuda_tree.add_tree(list(copies), copies[-1], wide)
                expected = tree_sum(values, accumulate_float32=wide)
                assert_same(copies[-1], expected, (dtype, count, wide))

    sums_match_the_cpu(device)
    products_match_the_cpu(device)
    far_apart_operands(device)


def on_triton(total):
    from rl_detcollective._bins import cuda as cuda_bins

    total._counts.kernels = cuda_bins
    return total


def sums_match_the_cpu(device):
    scales = 2.0 ** torch.randint(-150, 120, (6, 40, 30), generator=torch.manual_seed(0)).double()
    terms = leaves(6, (40, 30), torch.float64) * scales
    terms[1, 0, :4] = torch.tensor([torch.inf, -torch.inf, torch.nan, torch.inf])
    terms[2, 0, 3] = -1e300
    rows = torch.tensor([7, 2, 39])
    for compact, dtype in ((False, torch.float64), (False, torch.float32), (True, torch.float32)):
        results, on_device = [], on_triton(ExactSum((40, 30), device, compact=compact))
        for total in (ExactSum((40, 30), compact=compact), on_device):
            x = terms.to(total.device)
            total.add(x[5]).zero_().add_stacked(x[:3]).add(x[3].float()).all_reduce()
            total.add(x[4, :5], start=9).add_stacked(x[4:, :3].float(), rows=rows)
            total.add_stacked(x[3:].view(-1, 1, 30).repeat(3, 1, 1), start=20)
            results.append(total.value(out=torch.empty_like(x[0], dtype=dtype)))
        assert_same(*results, compact)


def products_match_the_cpu(device):
    from rl_detcollective._matmul import cuda, cuda_groups

    # A leaf's sum of these is exact in any order, and the sum of two leaves is not.
    def operands(rows, leaves, parts, columns, length=20):
        a = torch.randint(-9, 9, (rows, parts, leaves, length)).float()
        a *= 2.0 ** torch.randint(-20, 20, (rows, 1, leaves, 1))
        return a.flatten(1), torch.randint(-9, 9, (columns, parts * leaves * length)).float().T

    for dtype in (torch.float32, torch.bfloat16):
        for shape in (
            (1, 1, 1, 5),
            (130, 3, 2, 70),
            (9, 7, 1, 130),
            (1100, 2, 1, 129),
            (5, 8, 2, 9),
        ):
            a, b = (x.to(dtype) for x in operands(*shape))
            out = torch.empty(len(a), b.shape[1], device=device)
            cuda.multiply(a.to(device), b.to(device), out, *shape[1:3])
            assert_same(out, matmul(a, b, leaves=shape[1], parts=shape[2]), shape)
        rounded = torch.empty_like(out, dtype=torch.bfloat16)
        cuda.multiply(a.to(device), b.to(device), rounded, *shape[1:3])
        assert_same(rounded, out.cpu().bfloat16())
        # Laid out as in an input's gradient, each leaf of `a` is padded for wide loads.
        cuda.multiply(a.to(device), b.contiguous().to(device), padded := out * 0, *shape[1:3])
        assert_same(padded, out.cpu())

        a, b = (x.to(dtype) for x in operands(130, 4, 1, 70))
        a[0, 0], a[1, 0], a[1, 30], a[2] = torch.inf, torch.inf, -torch.inf, a[2] * 2.0**-100
        bounds, total = (0, 20, 40, 47, 60), on_triton(ExactSum((130, 70), device, compact=True))
        cuda.add_products(total._counts.bins, a.T.contiguous().T.to(device), b.to(device), bounds)
        expected = ExactSum((130, 70), compact=True).add_products(a, b, bounds)
        assert_same(total.value(), expected.value())

        on_device = torch.tensor([0, 20, 20, 40, 47, 47, 60], device=device)
        total = on_triton(ExactSum((3, 130, 70), device, compact=True))
        a, b = a[:, :60], b[:60]
        cuda_groups.add_grouped_products(
            total._counts.bins, a.to(device), b.to(device), on_device, 3
        )
        expected = ExactSum((3, 130, 70), compact=True).add_grouped_products(a, b, on_device.cpu())
        assert_same(total.value(), expected.value())

        a, b = (torch.randint(-9, 9, shape).to(device, dtype) for shape in ((200, 20), (3, 20, 70)))
        edges, out = (
            torch.tensor([0, 131, 131, 200], device=device),
            torch.empty(200, 70).to(device),
        )
        cuda_groups.multiply_groups(a, b, out, edges)
        assert_same(
            out, torch.cat([a[:131].float() @ b[0].float(), a[131:].float() @ b[2].float()])
        )
        sums, wide = torch.ones(3, 20, 20, device=device), a.float()
        cuda_groups.add_grouped_products(sums, a.T, a, edges, 3)
        assert_same(sums, 1 + torch.stack([x.T @ x for x in wide.split([131, 0, 69])]))


def far_apart_operands(device):
    """A stride that fits 32 bits, although a tile of K does not. Only 65 pages are ever touched."""
    from rl_detcollective._matmul import cuda

    column = torch.empty_strided((65, 1), (1 << 25, 1), dtype=torch.bfloat16, device=device)
    column.copy_(torch.arange(65)[:, None])
    out = torch.empty(1, 1, device=device)
    cuda.multiply(column.T, column, out, 1, 1)
    assert out.item() == sum(k * k for k in range(65))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_kernels_give_the_bits_of_the_cpu(device):
    run_ranks(kernels_match_the_cpu, 1, args=(device,), backend=None)


def compile_kernels(architecture):
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.compiler import GPUTarget

    from rl_detcollective._bins import cuda as cuda_bins
    from rl_detcollective._bins import formats
    from rl_detcollective._matmul import cuda, cuda_groups
    from rl_detcollective._tree import cuda as cuda_tree

    def build(kernel, types, **constants):
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assembly = triton.compile(source, target=GPUTarget("cuda", architecture, 32)).asm
        assert assembly["cubin"]
        assert ".ftz" not in assembly["ptx"]  # flushing subnormals would differ from the CPU
        return assembly["ptx"]

    for kind, leaf, out in [
        ("float32", "*fp32", "*i32"),
        ("float16", "*fp16", "*i16"),
        ("bfloat16", "*i16", "*i16"),
        ("float64", "*fp64", "*i64"),
        ("uint8", "*u8", "*u8"),
    ]:
        types = [(leaf,) * 7, out, "i32"]
        build(cuda_tree.tree_kernel, types, SPAN=8, KIND=kind, WIDE=False, BLOCK=cuda_tree._BLOCK)
    for form, count, term in ((formats.WIDE, "*i64", "*fp64"), (formats.COMPACT, "*i32", "*fp32")):
        bins, named = (
            ["*u8", count, count],
            dict(zip(["BITS", "UNIT", "HIGHEST"], form[1:], strict=True)),
        )
        types = [*bins, term, "*i64", "i32", "i32", "i32"]
        build(cuda_bins.add_kernel, types, **named, TERMS=4, BLOCK=64)
        build(cuda_bins.move_kernel, [*bins, "*u8", "i32"], BLOCK=256)
        build(cuda_bins.value_kernel, [*bins, count, "i32"], **named, BLOCK=256)
    # Small tiles, which compile quickly.
    tile = {"ROWS": 64, "COLUMNS": 16, "DEPTH": 16}
    for operand in ("*bf16", "*fp32"):
        types = [operand, operand, "*fp32", *["i32"] * 9]
        ptx = build(cuda.product_kernel, types, LEAVES=3, SPAN=4, PARTS=2, **tile)
        assert ("mma" in ptx) == (operand == "*bf16")  # float32 must not become TF32
    types = ["*bf16", "*bf16", "*u8", "*i32", "*i32", "*i32", *["i32"] * 8]
    build(cuda.terms_kernel, types, **tile)
    types = ["*bf16", "*bf16", "*fp32", "*i64"]
    assert "mma" in build(cuda_groups.groups_kernel, types + ["i32"] * 8, GROUPS=32, **tile)
    assert "mma" in build(cuda_groups.add_groups_kernel, types + ["i32"] * 7, **tile)


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_without_a_gpu(architecture):
    run_ranks(compile_kernels, 1, args=(architecture,), backend=None)
