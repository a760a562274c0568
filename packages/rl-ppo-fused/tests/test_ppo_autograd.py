import weakref

import pytest
import torch
from ppo_fused_problem import FORMS, Problem
from ppo_fused_reference import Case, assert_within
from ppo_fused_value_checks import compare_head
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from rl_ppo_fused import linear_log_probs, linear_loss, log_probs, ppo_loss

each_form = pytest.mark.parametrize("form", FORMS)


class Watch(TorchDispatchMode):
    """Counts multiplications in matrix products, and the most bytes that new tensors held."""

    def __init__(self, *known):
        super().__init__()
        self.multiplications, self.peak = 0, 0
        self.sizes = weakref.WeakKeyDictionary({x.untyped_storage(): 0 for x in known})

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        if isinstance(result, torch.Tensor) and not result.is_sparse:
            self.sizes.setdefault(result.untyped_storage(), result.untyped_storage().nbytes())
            self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@each_form
def test_no_grad(form):
    problem = Problem()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss = problem.loss_of(form)(*problem.inputs)
        assert not loss.requires_grad
        assert_within(loss, problem.expected_loss, 1e-5)


@each_form
@pytest.mark.parametrize("main_grad", [False, True])
def test_a_second_backward(form, main_grad):
    problem = Problem()
    if main_grad and form != "log_probs":
        problem.weight.main_grad = torch.zeros_like(problem.weight)
    extra = {"grad_scale": 0.5} if form == "linear_loss" else {}
    loss = problem.loss_of(form, **extra)(*problem.inputs)
    (0.5 * loss).backward(retain_graph=True)
    problem.check_grads(0.5)
    (2 * loss).backward()
    problem.check_grads(2.5)


@each_form
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("main_grad", [False, True])
def test_recomputation_counts_the_gradient_once(form, reentrant, main_grad):
    problem = Problem()
    if main_grad and form != "log_probs":
        problem.weight.main_grad = torch.zeros_like(problem.weight)
    loss = problem.loss_of(form, **{"grad_scale": 2.0} if form == "linear_loss" else {})
    doubled = checkpoint(
        lambda h: 2 * loss(h, problem.weight), problem.hidden, use_reentrant=reentrant
    )
    doubled.backward()
    problem.check_grads(2)


@pytest.mark.parametrize("form", FORMS[1:])
def test_autocast_leaves_the_head_alone(form):
    problem = Problem()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        problem.loss_of(form)(*problem.inputs).backward()
    problem.check_grads()


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_input_costs_no_product(form, frozen):
    problem = Problem()
    problem.inputs[frozen].requires_grad_(False)
    with Watch() as watch:
        problem.loss_of(form)(*problem.inputs).backward()
    assert watch.multiplications == (2 if form == "linear_loss" else 3) * 10 * 8 * 37
    assert problem.inputs[frozen].grad is None
    expected = (problem.grad_weight, problem.grad_hidden)[frozen]
    assert_within(problem.inputs[1 - frozen].grad, expected, 1e-5)


@pytest.mark.parametrize(
    ("main_grad", "promised", "upstream", "products"),
    [
        (False, None, 0.25, 3),
        (False, 2.0, 0.25, 3),
        (True, 1 / 3, 1 / 3, 3),
        (True, None, 0.25, 4),
        (True, 2.0, 0.25, 5),
        (True, 1.0, 0.0, 5),
    ],
)
def test_any_upstream_gradient_meets_the_fused_loss(main_grad, promised, upstream, products):
    problem = Problem()
    if main_grad:
        problem.weight.main_grad = torch.zeros_like(problem.weight)
    with Watch() as watch:
        (upstream * problem.loss_of("linear_loss", grad_scale=promised)(*problem.inputs)).backward()
    problem.check_grads(upstream)
    assert watch.multiplications == products * 10 * 8 * 37


def test_without_a_promise_the_forward_pass_leaves_main_grad_alone():
    problem = Problem()
    problem.weight.main_grad = torch.zeros_like(problem.weight)
    problem.loss_of("linear_loss")(*problem.inputs)
    with torch.no_grad():
        problem.loss_of("linear_loss", grad_scale=1.0)(*problem.inputs)
    assert not problem.weight.main_grad.any()


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_main_grad_of_a_half_precision_weight(form, dtype, monkeypatch):
    # So that the products are in float32 on every CPU, and any rounding is that of the sum.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    problem = Problem(dtype=torch.bfloat16)
    problem.weight.main_grad = torch.zeros(40, 8, dtype=dtype)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):  # as offloading does
        problem.loss_of(form)(*problem.inputs).backward()
    assert_within(
        problem.weight.main_grad, problem.grad_weight, 1e-5 if dtype == torch.float32 else 0.02
    )


@pytest.mark.parametrize("fused", [False, True])
def test_only_a_tile_is_held_and_no_buffer_like_the_weight(fused):
    case = Case(96, 4096)
    hidden, weight = case.randn(96, 64).requires_grad_(), case.randn(4096, 64).requires_grad_()
    weight.main_grad = torch.zeros_like(weight)
    options = {"entropy": True, "tile_tokens": 16}
    with Watch(hidden, weight, weight.main_grad) as watch:
        if fused:
            loss = linear_loss(
                hidden, weight, case.targets, case.token_losses, grad_scale=1, **options
            ).loss
        else:
            loss = case.loss(linear_log_probs(hidden, weight, case.targets, **options))
        loss.backward()
    tile = 16 * 4096 * 4
    assert tile < watch.peak < 1.5 * tile < weight.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_default_tiles_cover_a_ragged_batch(dtype):
    compare_head(Case(290, 75_000, entropy=False), dtype)


def test_the_loss_function_sees_each_tile_once():
    problem, seen = Problem(), []

    def token_losses(rows, values, entropy):
        seen.append((rows, entropy))
        return ppo_loss(values, values.detach(), torch.ones_like(values)).loss

    out = linear_loss(*problem.inputs, problem.case.targets, token_losses, tile_tokens=4)
    out.loss.backward()
    assert seen == [(slice(0, 4), None), (slice(4, 8), None), (slice(8, 10), None)]
    assert out.loss.item() == -10
    assert out.entropy is None
    assert not out.log_probs.requires_grad
    assert not out.token_losses.requires_grad


def test_a_loss_of_the_entropy_alone_or_of_nothing():
    problem = Problem(keep=None)
    problem.case.upstream[0] = 0
    expected = torch.autograd.grad(problem.loss_of("log_probs")(*problem.inputs), problem.inputs)
    weights, targets = problem.case.upstream[1], problem.case.targets
    for scale, token_losses in (
        (1, lambda rows, _, entropy: weights[rows] * entropy),
        (0, lambda rows, *_: weights[rows]),
    ):
        loss = linear_loss(*problem.inputs, targets, token_losses, **problem.options).loss
        for grad, wanted in zip(torch.autograd.grad(loss, problem.inputs), expected, strict=True):
            assert_within(grad, scale * wanted, 1e-5)


def test_a_gradient_that_the_loss_function_would_lose_is_an_error():
    problem, coefficient = Problem(), torch.ones((), requires_grad=True)
    with pytest.raises(ValueError, match="would not get one"):
        linear_loss(*problem.inputs, problem.case.targets, lambda _, x, __: coefficient.exp() * x)


def test_overwritten_logits_cannot_be_used_again():
    problem = Problem()
    loss = problem.loss_of("log_probs", overwrite_logits=True)(*problem.inputs)
    loss.backward(retain_graph=True)
    problem.check_grads()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_without_validation_a_broken_promise_is_still_an_error():
    problem = Problem()
    (2 * problem.loss_of("linear_loss", validate=False)(*problem.inputs)).backward()
    problem.check_grads(2)
    loss = problem.loss_of("linear_loss", validate=False, grad_scale=1.0)(*problem.inputs)
    with pytest.raises(RuntimeError, match="promised a gradient of 1"):
        (2 * loss).backward()


def test_a_large_gradient_is_reused_only_once_nothing_holds_it():
    logits = torch.randn(33, 1 << 17, requires_grad=True)
    targets = torch.arange(33)

    def gradient(factor):
        loss = factor * log_probs(logits, targets).log_probs.sum()
        return torch.autograd.grad(loss, logits)[0]

    row = gradient(1)[3]  # A view is all that is left of this one.
    expected = row.clone()
    second = gradient(2)
    address = second.data_ptr()
    del second
    third = gradient(4)
    assert third.data_ptr() == address
    assert torch.equal(row, expected)
    torch.testing.assert_close(third[3], 4 * expected)
