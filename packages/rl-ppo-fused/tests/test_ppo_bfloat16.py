"""The head in bfloat16, which some CPUs multiply by an instruction of their own."""

import math

import pytest
import torch
from ppo_fused_reference import Case, assert_within, oracle
from ppo_fused_value_checks import KEEPS, compare_head

from rl_ppo_fused import linear_log_probs, linear_loss


@pytest.mark.parametrize(
    ("tokens", "width", "vocab"), [(1, 2, 1), (32, 16, 64), (33, 18, 41), (70, 7, 2100)]
)
def test_logits_are_not_rounded_and_nothing_beside_the_weight_is_read(tokens, width, vocab):
    case = Case(tokens, vocab)
    hidden = case.randn(width, tokens).bfloat16().T
    framed = torch.full((vocab + 8, width + 3), math.nan, dtype=torch.bfloat16)
    weight = framed[:vocab, 1:-2].copy_(case.randn(vocab, width))
    expected = oracle(hidden.double() @ weight.double().T, case.targets)
    for layer in (weight, weight.T.contiguous().T):
        scores = linear_log_probs(hidden, layer, case.targets, entropy=True)
        assert_within(torch.stack(scores), torch.stack(expected), 1e-5)


@pytest.mark.parametrize("tile_tokens", [None, 130])
def test_gradients_are_nearer_to_float64_than_plain_torch_s(tile_tokens):
    case = Case(260, 13_000, entropy=False)
    layer = [case.randn(260, 32).bfloat16(), (case.randn(13_000, 32) / 2).bfloat16()]

    def plain(hidden, weight):
        return case.loss(oracle(hidden @ weight.T, case.targets))

    def fused(*inputs):
        return linear_loss(*inputs, case.targets, case.token_losses, tile_tokens=tile_tokens).loss

    def gradients(loss, dtype):
        inputs = [x.to(dtype, copy=True).requires_grad_() for x in layer]
        return torch.autograd.grad(0.3 * loss(*inputs), inputs)

    for exact, ours, theirs in zip(
        gradients(plain, torch.float64),
        gradients(fused, torch.bfloat16),
        gradients(plain, torch.bfloat16),
        strict=True,
    ):
        assert (ours - exact).norm() < (theirs - exact).norm()


@pytest.mark.parametrize("keep", KEEPS)
def test_without_that_instruction_only_the_gradients_themselves_are_rounded(keep, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    compare_head(Case(5, 90, 83, keep, "each"), torch.bfloat16, tile_tokens=3)
