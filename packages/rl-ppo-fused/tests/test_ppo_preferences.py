"""The losses over whole answers, against their formulas in plain floats."""

import math

import pytest
import torch

from rl_ppo_fused import bradley_terry_loss, dpo_loss, ipo_loss, kto_loss, simpo_loss

CHOSEN = [0.0, 3.5, -2.0, 40.0]
REJECTED = [0.0, -1.0, 0.25, 90.0]


def softplus(x):
    return math.log1p(math.exp(x))


@pytest.mark.parametrize(
    ("loss", "options", "formula"),
    [
        (bradley_terry_loss, {}, lambda d: softplus(-d)),
        (dpo_loss, {}, lambda d: softplus(-0.1 * d)),
        (ipo_loss, {"beta": 0.25}, lambda d: (d - 2) ** 2),
        (simpo_loss, {"beta": 2.0, "gamma": 0.7}, lambda d: softplus(0.7 - 2 * d)),
    ],
)
def test_a_pairs_loss_is_its_formula(loss, options, formula):
    sides = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (CHOSEN, REJECTED)]
    expected = [formula(a - b) for a, b in zip(CHOSEN, REJECTED, strict=True)]
    assert loss(*sides, **options).tolist() == pytest.approx(expected, rel=1e-12)
    assert torch.autograd.gradcheck(lambda *both: loss(*both, **options), sides)


def test_a_confident_mistake_keeps_a_finite_loss_and_its_gradient():
    chosen = torch.tensor([-1e4, 1e4], requires_grad=True)
    losses = bradley_terry_loss(chosen, torch.zeros(2))
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([1e4, 0.0])
    assert chosen.grad.tolist() == pytest.approx([-1.0, 0.0])


@pytest.mark.parametrize(("kl", "baseline"), [(1.5, 1.5), (-3.0, 0.0)])
def test_kto_weighs_each_side_around_a_baseline_that_has_no_gradient(kl, baseline):
    ratios = torch.tensor([2.0, 2.0], dtype=torch.float64, requires_grad=True)
    kl = torch.tensor(kl, requires_grad=True)
    losses = kto_loss(ratios, torch.tensor([True, False]), kl, beta=0.5, undesirable_weight=3.0)
    value = 1 / (1 + math.exp(-0.5 * (2 - baseline)))
    assert losses.tolist() == pytest.approx([1 - value, 3 * value])
    losses.sum().backward()
    assert kl.grad is None


def test_arguments_that_would_give_another_loss_are_refused():
    with pytest.raises(ValueError, match="rejected must have shape"):
        dpo_loss(torch.zeros(3), torch.zeros(3, 1))
    with pytest.raises(ValueError, match="beta must be positive"):
        ipo_loss(torch.zeros(3), torch.zeros(3), beta=0)
    with pytest.raises(TypeError, match=r"desirable must be torch\.bool"):
        kto_loss(torch.zeros(2), torch.tensor([1, -1]), 0.0)
