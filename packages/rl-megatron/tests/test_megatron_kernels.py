"""The row-wise kernels against float64, row by row, and in Triton."""

import importlib.util
import random
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron_fixtures import PRELOAD
from megatron_simulated_cuda import interpret_triton

from rl_megatron._model import kernels
from rl_testing import run_ranks

ACTIVATIONS = ("silu", "gelu")
DTYPES = [torch.float32, torch.bfloat16]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def inputs(rows, width, dtype, device="cpu"):
    generator = torch.manual_seed(width)
    x, grad = (torch.randn(rows, 3, 2 * width, generator=generator) * 3 for _ in range(2))
    x[0, 0, :4] = torch.tensor([-200, 200, -86, 0])
    angles, gain = torch.rand(rows, width) * 7, torch.randn(2 * width)
    angles = torch.cat([angles.cos(), angles.sin()], 1).to(device)
    return gain.to(device, dtype), x.to(device, dtype), grad.to(device, dtype), angles


def every_result(gain, x, grad, angles):
    """Each has one row for each of `x`."""
    grad_x, terms = kernels.normalize_backward(grad, x, gain, 1e-5)
    rows, weights = x.flatten(0, 1).flip(0), angles[:, :3]
    places = torch.arange(len(rows), device=x.device).flip(0).view(-1, 3)
    grad_rows, grad_weights = kernels.combine_backward(grad[:, 0] / 64, rows, weights, places)
    return [
        kernels.normalize(x, gain, 1e-5),
        grad_x,
        terms.view(x.shape),
        *(kernels.gate(x.flatten(1), name) for name in ACTIVATIONS),
        *kernels.gate_backward(grad.flatten(1).chunk(2, 1)[0], x.flatten(1), "silu"),
        kernels.gate_backward(grad.flatten(1).chunk(2, 1)[0], x.flatten(1), "gelu")[0],
        kernels.combine(rows, weights, places),
        grad_rows.flip(0).view(x.shape),
        grad_weights,
        kernels.rotate(x, angles),
        kernels.rotate(grad, angles, -1.0),
    ]


def check_values(rows, width, dtype, device):
    given = inputs(rows, width, dtype, device)
    gain, x, grad, angles = (tensor.cpu().double().requires_grad_() for tensor in given)
    normal = F.rms_norm(x, gain.shape, eps=1e-5)
    gate, up = x.flatten(1).chunk(2, 1)
    activation, gelu = F.silu(gate) * up, F.gelu(gate, approximate="tanh") * up
    combined = (x * (weights := angles[:, :3, None])).sum(1)
    grad_x, grad_weights = torch.autograd.grad(combined, (x, weights), grad[:, 0] / 64)
    half = grad.flatten(1).chunk(2, 1)[0]
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(*angles[:, None].chunk(2, -1))
    turned = torch.cat([turned.real, turned.imag], -1)
    expected = [
        normal * gain,
        *torch.autograd.grad(normal * gain, x, grad),
        normal * grad,
        activation,
        gelu,
        torch.autograd.grad(activation, x, half, retain_graph=True)[0].flatten(1),
        activation,
        torch.autograd.grad(gelu, x, half)[0].flatten(1),
        combined,
        grad_x,
        grad_weights[..., 0],
        turned,
        *torch.autograd.grad(turned, x, grad),
    ]
    tolerance = {"rtol": 2e-6 if dtype == torch.float32 else 2**-7, "atol": 2e-5}
    torch.testing.assert_close(
        [r.cpu().double() for r in every_result(*given)], expected, **tolerance
    )


def check_adam_and_squares(device):
    master, *grads = torch.randn(3, 5000, generator=torch.manual_seed(0)).to(device)
    param = master.cpu().double().requires_grad_()
    reference = torch.optim.AdamW([param], lr=0.1, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.2)
    whole = [master.clone(), torch.zeros_like(master), torch.zeros_like(master)]
    in_pieces = [tensor.clone() for tensor in whole]
    for count, grad in enumerate(grads, 1):
        param.grad = grad.cpu().double() * 0.5
        reference.step()
        rate, unbias = 0.1 / (1 - 0.9**count), (1 - 0.95**count) ** -0.5
        step = kernels.AdamStep(0.5, 0.9, 0.1, 0.95, 0.05, rate, unbias, 1e-3, 0.98)
        kernels.adam(whole[0], grad, *whole[1:], step)
        for piece in (slice(3), slice(3, 1030), slice(1030, None)):
            kernels.adam(in_pieces[0][piece], grad[piece], *(t[piece] for t in in_pieces[1:]), step)
    torch.testing.assert_close(whole[0].cpu(), param.detach().float(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(in_pieces, whole, rtol=0, atol=0)

    expected = sum(round((value * 2**22) ** 2) for value in master.tolist())
    assert sum(kernels.squares(master, 22).tolist()) == expected
    assert sum(kernels.squares(master * 2.0**100, -78).tolist()) == expected
    mixed = (bits * kernels.HASH_FACTOR for bits in master.view(torch.int32).tolist())
    assert (sum(kernels.hashes(master).tolist()) - sum(x ^ (x >> 29) for x in mixed)) % 2**64 == 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_match_float64(dtype):
    for width in (2, 37, 288):
        check_values(9, width, dtype, "cpu")


def test_adam_and_squares_are_right_in_any_pieces():
    check_adam_and_squares("cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_s_bits_depend_on_no_other_row_or_thread(dtype, device):
    draw = random.Random(0)
    for width in (5, 99, 288):
        gain, *rows = inputs(300, width, dtype, device)
        torch.set_num_threads(3)
        whole = every_result(gain, *rows)
        for count in (0, 1, 7, 250):
            torch.set_num_threads(draw.choice([1, 2]))
            picked = draw.sample(range(300), count)
            found = every_result(gain, *(tensor[picked] for tensor in rows))
            for some, every in zip(found, whole, strict=True):
                assert torch.equal(some.flatten(), every[picked].flatten())


def check_triton(device):
    if device == "cpu":
        interpret_triton()
    from rl_megatron._model.kernels import cuda

    with mock.patch.object(kernels, "_kernels", return_value=cuda):
        for dtype in DTYPES:
            check_values(2, 350, dtype, device)
        check_adam_and_squares(device)
        found = [every_result(*inputs(2, 350, dtype, device)) for dtype in DTYPES]
    expected = [every_result(*inputs(2, 350, dtype)) for dtype in DTYPES]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@needs_triton
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_triton_kernels_are_right_and_have_the_cpu_s_bits(device):
    run_ranks(check_triton, 1, args=(device,), backend=None, preload=PRELOAD)


def compile_kernels(architecture, stored):
    import triton
    from triton.backends.compiler import GPUTarget

    from rl_megatron._model.kernels import cuda

    types = {
        "normalize": [stored] * 3 + ["i32", "fp32"],
        "normalize_backward": [stored] * 4 + ["*fp32", "i32", "fp32"],
        "gate": [stored] * 2 + ["i32", "fp32", "fp32"],
        "gate_backward": [stored] * 4 + ["i32", "fp32", "fp32"],
        "combine": [stored, "*fp32", "*i64", stored, "i32", "constexpr"],
        "combine_backward": [stored, "*fp32", "*i64", stored, stored, "*fp32", "i32", "constexpr"],
        "rotate": [stored, "*fp32", stored, "constexpr", "i32", "fp32"],
        "adam": ["*fp32"] * 4 + ["i32"] + ["fp32"] * 9,
        "hashes": ["*fp32", "*i64", "i32"],
        "squares": ["*fp32", "*i64", "i32", "i32"],
    }
    for name, kernel in cuda.KERNELS.items():
        signature = dict(zip(kernel.arg_names, [*types[name], "constexpr"], strict=True))
        constants = {key: 128 for key, kind in signature.items() if kind == "constexpr"}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        target = GPUTarget("cuda", architecture, 32)
        code = triton.compile(source, target, {"enable_fp_fusion": False}).asm
        assert code["cubin"]
        assert not re.search(r"\.(approx|full|ftz)\.", code["ptx"]), name  # they round otherwise


@needs_triton
@pytest.mark.parametrize(("architecture", "stored"), [(80, "*fp32"), (90, "*i16")])
def test_triton_kernels_compile_without_a_gpu(architecture, stored):
    run_ranks(compile_kernels, 1, args=(architecture, stored), backend=None, preload=PRELOAD)
