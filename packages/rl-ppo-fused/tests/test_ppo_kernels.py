import importlib.util
import itertools
import os
import subprocess
import sys

import ppo_fused_draw_checks
import ppo_fused_value_checks
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ppo_fused_ranks import run_ranks
from ppo_fused_reference import FLOAT_TYPES, Case
from ppo_fused_value_checks import KEEPS, compare_head, compare_logits

from rl_ppo_fused import (
    FixedOrder,
    KeptIds,
    draw,
    kernel_name,
    linear_draw,
    linear_log_probs,
    linear_loss,
    log_probs,
)
from rl_ppo_fused._head import reference
from rl_testing._triton import round_as_a_gpu

CHECKS = ppo_fused_value_checks.CHECKS + ppo_fused_draw_checks.CHECKS
each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@each_check
@pytest.mark.parametrize("kernels", ["numba", "torch"])
def test_on_cpu(check, kernels, monkeypatch):
    monkeypatch.setenv("RL_PPO_FUSED_KERNEL", kernels)
    assert kernel_name("cpu") == kernels
    check("cpu")


@each_check
@pytest.mark.cuda
def test_on_a_gpu(check):
    assert kernel_name("cuda") == "triton"
    check("cuda")


def _interpret_triton(checks):
    os.environ.update(TRITON_INTERPRET="1", RL_PPO_FUSED_KERNEL="triton")
    round_as_a_gpu()
    assert kernel_name("cpu") == "triton"
    for check in checks:
        check("cpu")


# The interpreter is slow. These reach every kernel, with and without a cap, a mask and leaves.
QUICK_CHECKS = [
    ppo_fused_value_checks.a_scale_a_soft_cap_and_a_bias,
    ppo_fused_value_checks.a_row_that_keeps_all_has_the_bits_of_no_mask,
    ppo_fused_draw_checks.masked_tied_and_shifted_logits,
    ppo_fused_draw_checks.the_layer_draws_with_the_bits_of_training,
]
OTHER_CHECKS = [check for check in CHECKS if check not in QUICK_CHECKS]


@needs_triton
@pytest.mark.parametrize(
    "checks",
    [QUICK_CHECKS, pytest.param(OTHER_CHECKS, marks=pytest.mark.slow)],
    ids=["few", "rest"],
)
def test_under_the_triton_interpreter(checks):
    run_ranks(_interpret_triton, 1, args=(checks,), timeout=900)


def _compile_triton(capability, variants):
    """Catches the launches that real calls make, and compiles each for a GPU that is not here."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    from rl_ppo_fused._common import devices

    target = GPUTarget("cuda", capability, 32)
    backend, compiled = make_backend(target), {}

    def compile_instead(kernel, *, grid, warmup, **arguments):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, arguments, *bind(**arguments))
        binary = triton.compile(ASTSource(kernel, *source), target, vars(options))
        compiled[kernel.__name__] = len(binary.asm["cubin"])
        for name in ("best", "counts"):  # results that are used as indices
            arguments.get(name, torch.empty(0)).zero_()

    triton.JITFunction.run, devices.kernel_name = compile_instead, lambda device: "triton"
    for columns, keep, entropy, cap, dtype in variants:
        case = Case(2, columns, keep=keep, entropy=entropy, cap=cap)
        logits = torch.zeros(2, columns, dtype=dtype, requires_grad=True)
        case.loss(log_probs(logits, case.targets, **case.options())).backward()
        if keep != "dense":
            draw(logits, case.targets, case.targets, top_p=0.5 if keep else 1, soft_cap=cap)
    return compiled


# Triton makes a constant of an integer argument that is 1, so one shard has a single column.
EVERY_VARIANT = [
    (*options, dtype)
    for options, dtype in zip(
        [*itertools.product([64], KEEPS, (False, True), (None, 30.0)), (1, "sparse", True, None)],
        itertools.cycle(FLOAT_TYPES),
    )
]


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "variants",
    [
        pytest.param([(64, "sparse", False, 30.0, torch.bfloat16)], id="one"),
        pytest.param(EVERY_VARIANT, id="every", marks=pytest.mark.slow),
    ],
)
def test_triton_kernels_compile(capability, variants):
    (compiled,) = run_ranks(_compile_triton, 1, args=(capability, variants), timeout=300)
    names = {name.removesuffix("_kernel") for name, size in compiled.items() if size}
    sampling = {"floors", "kept_ids", "choose"}
    assert names == {"partials", "gradient", "kept_gradient", "portable", *sampling}


def _on_a_device_without_values():
    """The CUDA path on the meta device, where reading a value is an error. Returns its launches."""
    import triton

    from rl_ppo_fused._common import devices

    launches, counts = [], []
    triton.JITFunction.run = lambda kernel, **_: launches.append(kernel.__name__)
    devices.kernel_name = lambda device: "triton"

    def product(a, b, leaves=1, out=None):
        launches.append("product")
        return torch.mm(a, b, out=out)

    hidden, weight = (torch.empty(n, 8, device="meta", requires_grad=True) for n in (12, 64))
    ids = torch.empty(13, dtype=torch.int64, device="meta")
    options = {"keep_mask": KeptIds(ids, ids), "vocab_size": ids[1:], "entropy": True}
    for chunks, leaves in (([0, 12], 1), (range(13), 16)):
        order = FixedOrder(
            chunks, leaves, product=product, add_weight_product=lambda *_: launches.append("hook")
        )
        linear_loss(
            hidden, weight, ids[1:], lambda _, x, y: x + y, order=order, grad_scale=1.0,
            validate=False, **options,
        ).loss.backward()  # fmt: skip
        for rule in ({"top_p": torch.rand(12)}, {"top_k": ids[1:], "temperature": hidden[:, 0]}):
            linear_draw(hidden, weight, torch.arange(12), ids[1:], order=order, **rule)
        counts.append((len(launches), launches.count("product"), launches.count("hook")))
        launches.clear()
    with pytest.raises(RuntimeError, match="meta"):
        linear_loss(hidden, weight, ids[1:], lambda _, x, y: x, order=order)
    return counts


@needs_triton
def test_nothing_waits_for_the_device_or_loops_over_chunks_and_leaves():
    # Each of three softmaxes takes a `log`, and over several leaves an `exp` too.
    assert run_ranks(_on_a_device_without_values, 1) == [[(20, 4, 1), (23, 4, 1)]]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 5),
    st.integers(1, 3000),
    st.integers(0, 1100),
    st.sampled_from(KEEPS),
    st.sampled_from(FLOAT_TYPES),
    st.booleans(),
    st.booleans(),
)
def test_random_shapes(tokens, vocab, padding, keep, dtype, entropy, overwrite):
    case = Case(tokens, vocab + padding, vocab, keep, "each", entropy, seed=vocab)
    logits = (2 * case.randn(tokens, vocab + padding)).to(dtype)
    compare_logits(case, logits, overwrite_logits=overwrite)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:])
def test_half_precision_is_float32_rounded_once(dtype):
    case = Case(8, 3001)
    half = (3 * case.randn(8, 3001)).to(dtype).requires_grad_()
    single = half.detach().float().requires_grad_()
    scores = [log_probs(x, case.targets, entropy=True) for x in (half, single)]
    sum(map(case.loss, scores)).backward()
    assert all(map(torch.equal, *scores))
    assert torch.equal(half.grad, single.grad.to(dtype))


@pytest.mark.parametrize("options", [{"tile_tokens": 3}, {"order": FixedOrder([0, 2, 7], 2)}])
def test_the_tiled_head_equals_its_reference(options):
    case = Case(7, 90, 83, "sparse", "each")
    layer = [case.randn(*shape).requires_grad_() for shape in ((7, 5), (90, 5), (90,))]
    results = []
    for head, own in ((linear_log_probs, options), (reference.linear_log_probs, {})):
        scores = head(*layer[:2], case.targets, bias=layer[2], **case.options(), **own)
        results.append([*scores, *torch.autograd.grad(case.loss(scores), layer)])
    torch.testing.assert_close(*results)


def _half_precision_products():
    """The head as it runs on CUDA, with CPU kernels for the two products that only CUDA has."""
    from rl_ppo_fused._head import projection

    def mm(left, right, out_dtype, *, out):
        assert left.dtype == right.dtype != out.dtype == out_dtype
        return torch.mm(left.float(), right.float(), out=out)

    def addmm(total, left, right, out_dtype, *, out):
        return torch.add(total, mm(left, right, out_dtype, out=torch.empty_like(out)), out=out)

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype_out", mm, "CPU")
    library.impl("addmm.dtype_out", addmm, "CPU")
    projection.operand_dtype = lambda weight: weight.dtype
    # Not bfloat16, which has a product of its own on a CPU.
    for options in ({"tile_tokens": 3}, {"order": FixedOrder([0, 2, 5], 2)}):
        compare_head(Case(5, 90, 83, "sparse", "each"), torch.float16, rounds=True, **options)


def test_the_head_with_half_precision_products():
    run_ranks(_half_precision_products, 1)


def _with_thread_counts(openmp):
    from rl_ppo_fused._runtime import threads as runtime_threads

    if not openmp:
        runtime_threads._parallel = None
    case, results = Case(37, 20_000, keep="dense"), []
    logits = case.randn(37, 20_000).requires_grad_()
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        scores = log_probs(logits, case.targets, **case.options())
        results.append(
            [x.detach() for x in (*scores, *torch.autograd.grad(case.loss(scores), logits))]
        )
        assert torch.get_num_threads() == threads
    return results


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_do_not_change_the_bits(openmp):
    ((first, *others),) = run_ranks(_with_thread_counts, 1, args=(openmp,))
    for other in others:
        assert all(map(torch.equal, first, other))


def test_a_first_call_on_several_threads():
    script = """
import sys, torch, rl_ppo_fused as ppo
torch.set_num_threads(2)
hidden = torch.ones(128, 2, requires_grad=True)
out = ppo.linear_loss(hidden, torch.ones(16384, 2), torch.arange(128), lambda _, x, __: x)
out.loss.backward()
assert torch.allclose(out.log_probs.exp(), torch.tensor(1 / 16384))
assert "sympy" not in sys.modules, "which takes half a second to import"
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_the_device_picks_the_kernels(monkeypatch):
    assert kernel_name(torch.device("cpu")) == "numba"
    assert kernel_name("mps") == "torch"
    monkeypatch.setenv("RL_PPO_FUSED_KERNEL", "numba")
    with pytest.raises(ValueError, match="cannot run on cuda"):
        kernel_name("cuda:0")
    monkeypatch.setenv("RL_PPO_FUSED_KERNEL", "fast")
    with pytest.raises(ValueError, match="one of numba, triton, torch"):
        kernel_name("cpu")
