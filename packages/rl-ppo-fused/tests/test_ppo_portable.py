"""The portable functions against mpmath, and the Triton kernels' bits against the CPU's."""

import importlib.util
import math
import os
import platform
import subprocess
import sys

import mpmath
import pytest
import torch
from ppo_fused_ranks import run_ranks
from ppo_fused_reference import Case

from rl_ppo_fused import draw, log_probs, portable
from rl_ppo_fused._portable import reference
from rl_ppo_fused._portable.series import FUNCTIONS
from rl_testing._triton import round_as_a_gpu

TRUE = {
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "log_sigmoid": lambda x: -mpmath.log1p(mpmath.exp(-x)),
}
SPECIAL = [0.0, -1.0, -2.0, 5e-324, 709.7, 710.0, -745.0, -746.0, math.inf, -math.inf, math.nan]


def arguments(name):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, 100, dtype=torch.float64, generator=generator)
    largest = {"sin": 1e7, "cos": 1e7, "log": 1e300, "sqrt": 1e300}.get(name, 150)
    x = (x * x.new_tensor([1e-9, 1, 10, largest])[:, None]).flatten()
    return x.abs() if name in ("log", "sqrt") else x[x > -1] if name == "log1p" else x


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_are_within_three_last_places_and_edges_are_torch_s(name):
    function, x = getattr(portable, name), arguments(name)
    with mpmath.workprec(120):
        true = TRUE.get(name) or getattr(mpmath, name)
        expected = x.new_tensor([float(true(mpmath.mpf(value))) for value in x.tolist()])
    torch.testing.assert_close(function(x), expected, rtol=3 * 2.0**-52 * (name != "sqrt"), atol=0)
    edges = x.new_tensor(SPECIAL)
    torch.testing.assert_close(function(edges), reference.evaluate(name, edges), equal_nan=True)
    # Neither the place in a tensor nor its strides change a bit.
    narrow = x[:300].float()
    assert torch.equal(function(narrow[1::7]), function(narrow)[1::7])
    assert torch.equal(function(narrow[5]), function(narrow.double())[5].float())


@pytest.mark.parametrize("name", [*FUNCTIONS, "softmax", "sum"])
def test_first_and_second_gradients(name):
    x = torch.tensor([[0.3, 1.7, 4.0], [0.01, 2.0, 0.9]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(getattr(portable, name), x)
    assert torch.autograd.gradgradcheck(getattr(portable, name), x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_tensor_that_several_threads_share(dtype):
    x = torch.randn(40_001, generator=torch.manual_seed(0)).to(dtype)
    torch.testing.assert_close(portable.exp(x), x.double().exp().to(dtype))


def test_softmax_and_sum_take_the_last_dimension():
    for width in (1, 2, 5, 64):
        x = torch.randn(2, 3, width, generator=torch.manual_seed(width)) * 30
        torch.testing.assert_close(portable.softmax(x), x.double().softmax(-1).float())
        torch.testing.assert_close(portable.sum(x.double()), x.double().sum(-1))
    assert portable.sum(torch.ones(3, 0)).tolist() == [0, 0, 0]
    assert portable.softmax(torch.tensor([-math.inf, 2.0])).tolist() == [0, 1]


def test_transforms_work_and_other_arguments_are_refused():
    x = torch.tensor([0.5, -2.0])
    slopes = torch.func.vmap(torch.func.grad(portable.log_sigmoid))(x)
    torch.testing.assert_close(slopes, torch.sigmoid(-x))
    assert portable.sin(torch.tensor(2.0**27)).isnan()
    for wrong in (1.0, torch.arange(2)):
        with pytest.raises(TypeError, match="floating-point tensor"):
            portable.exp(wrong)


def _every_result(device):
    results = []
    for name in FUNCTIONS:
        x = torch.cat([arguments(name)[::4], torch.tensor(SPECIAL, dtype=torch.float64)])
        results.append(getattr(portable, name)(x.to(device)))
    for keep, cap in ((None, None), ("dense", 5.0), ("sparse", 5.0)):
        case = Case(2, 2100, 2090, keep, "each", True, cap=cap)
        logits = (4 * case.randn(2, 2100)).requires_grad_()
        options = {k: _to(device, value) for k, value in case.options().items()}
        scores = log_probs(logits.to(device), case.targets.to(device), **options)
        results += [*scores, *torch.autograd.grad((scores[0] + scores[1] * 0.3).sum(), logits)]
    for rule in ({}, {"top_k": 40}, {"temperature": 0}):
        counters = case.targets.to(device)
        results += draw(logits.detach().to(device), counters, counters, **rule)[:2]
    return [x.detach().cpu() for x in results]


def _to(device, value):
    if isinstance(value, tuple):
        return type(value)(*(x.to(device) for x in value))
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _compare_with_triton(device):
    expected = _every_result("cpu")
    if device == "cpu":
        os.environ.update(TRITON_INTERPRET="1", RL_PPO_FUSED_KERNEL="triton")
        round_as_a_gpu()
    torch.testing.assert_close(_every_result(device), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_triton_kernels_have_the_cpu_s_bits(device):
    run_ranks(_compare_with_triton, 1, args=(device,), timeout=300)


FLOAT16 = """
import numba, torch
from rl_ppo_fused._common import simd

@numba.njit
def convert(halves, wide, floats, narrow, count):
    for i in range(0, count, simd.LANES):
        simd.store(wide + 4 * i, simd.load_float16(halves + 2 * i))
        simd.store_float16(narrow + 2 * i, simd.load(floats + 4 * i))

halves = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16).repeat(5)
# Each float16 itself, the tie above it, that tie's two neighbours, and values far too large.
steps = torch.tensor([0, 0x1000, 0xFFF, 0x1001, 1 << 27]).repeat_interleave(1 << 16)
floats = (halves.float().view(torch.int32) + steps.int()).view(torch.float32)
wide, narrow = torch.empty_like(floats), torch.empty_like(halves)
convert(*(x.data_ptr() for x in (halves, wide, floats, narrow)), len(halves))
expected = halves.float(), floats.half()
torch.testing.assert_close((wide, narrow), expected, rtol=0, atol=0, equal_nan=True)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="stands in for an older x86 processor")
def test_float16_converts_without_f16c():
    target = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-c", FLOAT16], env=os.environ | target, check=True)
