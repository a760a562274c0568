import math
import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013
from torch import tensor

import rl_ppo_fused as ppo

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
numbers = st.floats(-4, 4, width=32)
POLICY_LOSSES = (ppo.ppo_loss, ppo.gspo_loss, ppo.cispo_loss, ppo.sapo_loss)


def at_ratios(loss_function, ratios, advantages, **options):
    """Losses, gradients and clip flags where the new log-probability is -2."""
    new = torch.full((len(ratios),), -2.0, requires_grad=True)
    loss, clipped = loss_function(new, -2 - tensor(ratios).log(), tensor(advantages), **options)
    loss.sum().backward()
    return loss.tolist(), new.grad.tolist(), clipped.tolist()


def test_ppo_clips_each_side_at_its_own_bound():
    ratios, advantages = [1.25, 1.5, 0.5, 1.5, 0.5, 0.85], [2, 2, 2, -2, -2, -2]
    loss, grad, clipped = at_ratios(ppo.ppo_loss, ratios, advantages, clip_low=0.2, clip_high=0.28)
    assert loss == approx([-2.5, -2.56, -1, 3, 1.6, 1.7])
    assert grad == approx([-2.5, 0, -1, 3, 0, 1.7])
    assert clipped == [False, True, False, False, True, False]


def test_dual_clip_caps_negative_advantages_only():
    loss, grad, clipped = at_ratios(ppo.ppo_loss, [5.0, 2.0, 5.0], [-2, -2, 2], dual_clip=3)
    assert loss == approx([6, 4, -2.4])
    assert grad == approx([0, 4, 0])
    assert clipped == [True, False, True]


def test_cispo_clips_the_weight_and_keeps_the_gradient():
    loss, grad, clipped = at_ratios(
        ppo.cispo_loss, [3.0, 1.1, 0.5], [2, 2, -1], clip_low=0.2, clip_high=0.5
    )
    assert loss == approx([6, 4.4, -1.6])
    assert grad == approx([-3, -2.2, 0.8])
    assert clipped == [True, False, True]


def test_sapo_gates_by_the_sign_of_the_advantage():
    loss, grad, _ = at_ratios(ppo.sapo_loss, [1.0, 2.0, 2.0], [3, 1, -1], tau_negative=2)
    # sigmoid(1) = 0.7310586 and sigmoid(2) = 0.8807971; the gradient is -4 p (1 - p) r A.
    assert loss == approx([-6, -2.9242344, 1.7615942])
    assert grad == approx([-3, -1.5728955, 0.8399487])


def test_gspo_has_the_value_and_gradient_of_the_sequence_objective():
    new = tensor([-1.0, -2.0, -1.5, -0.5, -3.0], requires_grad=True)
    old, lengths = tensor([-1.3, -1.9, -2.0, -1.0, -3.2]), tensor([2, 3])
    mean = ppo.sequence_log_ratio(new, old, lengths)
    assert mean.tolist() == approx([0.1, 0.1, 0.4, 0.4, 0.4], abs=1e-6)
    loss, clipped = ppo.gspo_loss(new, mean, torch.full((5,), 2.0), clip_low=0.2, clip_high=0.2)
    total = (loss / lengths.repeat_interleave(lengths)).sum()
    total.backward()
    assert total.item() == approx(-2 * math.exp(0.1) - 2 * 1.2)
    assert new.grad.tolist() == approx([-math.exp(0.1)] * 2 + [0] * 3)
    assert clipped.tolist() == [False] * 2 + [True] * 3


@pytest.mark.parametrize("loss_function", POLICY_LOSSES)
def test_extreme_ratios_stay_finite(loss_function):
    new = tensor([-1.0, -1.0, -200.0, -200.0], requires_grad=True)
    loss, _ = loss_function(new, tensor([-200.0, 200.0, -1.0, -1.0]), tensor([1, -1, 0, -1]))
    loss.sum().backward()
    assert loss.isfinite().all()
    assert new.grad.isfinite().all()


@pytest.mark.parametrize("loss_function", [*POLICY_LOSSES, ppo.value_loss, ppo.kl_estimate])
def test_a_token_has_the_same_bits_wherever_it_lies(loss_function):
    inputs = torch.randn(3, 203, generator=torch.Generator().manual_seed(0))

    def results(part):
        new = part[0].clone().requires_grad_()
        if loss_function is ppo.kl_estimate:
            loss = loss_function(new, part[1])
        else:
            loss = loss_function(new, *part[1:]).loss
        return torch.stack([loss, *torch.autograd.grad(loss.sum(), new)])

    assert torch.equal(results(inputs), torch.cat([results(x) for x in inputs.split(3, 1)], 1))


def test_value_loss_takes_the_larger_error():
    values = tensor([1.0, 1.0, 0.1], requires_grad=True)
    old, returns = torch.zeros(3), tensor([2.0, -1.0, 2.0])
    loss, clipped = ppo.value_loss(values, old, returns, clip=0.5)
    loss.sum().backward()
    assert loss.tolist() == approx([1.125, 2, 1.805])
    assert values.grad.tolist() == approx([0, 2, -1.9])
    assert clipped.tolist() == [True, False, False]
    assert ppo.value_loss(values, old, returns, clip=None).loss.tolist() == approx([0.5, 2, 1.805])


def test_kl_estimates():
    new, reference = tensor([0.5, 0.1]).log(), tensor([0.25, 0.4]).log()
    assert ppo.kl_estimate(new, reference, "k1").tolist() == approx([0.6931472, -1.3862944])
    assert ppo.kl_estimate(new, reference, "k2").tolist() == approx([0.2402265, 0.9609060])
    assert ppo.kl_estimate(new, reference, "k3").tolist() == approx([0.1931472, 1.6137056])


def test_k3_is_clamped():
    new = tensor([-101.0], requires_grad=True)
    estimate = ppo.kl_estimate(new, tensor([-1.0]), "k3")
    estimate.backward()
    assert (estimate.item(), new.grad.item()) == (approx(math.exp(20) - 21), 0)


def test_importance_weights_by_token():
    log_ratio = tensor([0.25, 1.5, 3.0, math.inf]).log().requires_grad_()
    assert ppo.importance_weights(log_ratio).tolist() == approx([0.25, 1.5, 2, 2])
    assert ppo.importance_weights(log_ratio, low=0.5).tolist() == approx([0.5, 1.5, 2, 2])
    masked = ppo.importance_weights(log_ratio, mode="mask", low=0.5)
    assert masked.tolist() == approx([0, 1.5, 0, 0])
    assert not masked.requires_grad


def test_importance_weights_by_sequence():
    trainer, mask = tensor([2, math.nan, 2, 0.5, 9]).log(), tensor([1, 0, 1, 1, 0])

    def weights(reduce, mode):
        log_ratio = ppo.sequence_log_ratio(
            trainer, torch.zeros(5), [3, 0, 1, 1], mask=mask, reduce=reduce
        )
        return ppo.importance_weights(log_ratio, mode=mode, high=3).tolist()

    assert weights("sum", "truncate") == approx([3, 3, 3, 0.5, 1])
    assert weights("sum", "mask") == approx([0, 0, 0, 0.5, 1])
    assert weights("mean", "mask") == approx([2, 2, 2, 0.5, 1])


def test_gae_skips_masked_tokens():
    advantages, returns = ppo.gae(
        tensor([1.0]),
        tensor([0.2, 9, 0.5, math.nan]),
        [4],
        mask=tensor([1, 0, 1, 0]),
        gamma=1,
        lam=0.5,
    )
    assert advantages.tolist() == approx([0.55, 0, 0.5, 0])
    assert returns.tolist() == approx([0.75, 0, 1, 0])


@seeded
@given(
    st.lists(st.tuples(numbers, st.lists(st.tuples(numbers, numbers, st.booleans()), max_size=6))),
    st.floats(0, 1),
    st.floats(0, 1),
)
def test_gae_is_the_discounted_sum_of_temporal_differences(samples, gamma, lam):
    expected = []
    for reward, tokens in samples:
        steps = [(value, paid) for value, paid, trained in tokens if trained]
        following = [gamma * value for value, _ in steps[1:]] + [reward]
        deltas = [
            paid + after - value for (value, paid), after in zip(steps, following, strict=False)
        ]
        sums = (
            sum((gamma * lam) ** k * d for k, d in enumerate(deltas[t:])) for t in range(len(steps))
        )
        expected += [next(sums) if trained else 0 for *_, trained in tokens]
    values, paid, mask = tensor([t for _, tokens in samples for t in tokens]).reshape(-1, 3).T
    rewards, lengths = tensor([r for r, _ in samples]), [len(tokens) for _, tokens in samples]
    result = ppo.gae(rewards, values, lengths, mask=mask, token_rewards=paid, gamma=gamma, lam=lam)
    assert result.advantages.tolist() == approx(expected, abs=1e-5)


def test_group_baselines():
    rewards, groups = tensor([0, 1, 4, 4, 4, 7]), ["a", "a", "b", "b", "b", "c"]
    assert ppo.grpo_advantages(rewards, groups, normalize=False).tolist() == [-0.5, 0.5, 0, 0, 0, 0]
    assert ppo.grpo_advantages(rewards, groups).tolist() == approx(
        [-0.7071058, 0.7071058, 0, 0, 0, 0]
    )
    assert ppo.rloo_advantages(rewards, groups).tolist() == [-1, 1, 0, 0, 0, 0]


@seeded
@given(st.lists(st.tuples(numbers, st.integers(-2, 2))))
def test_groups_may_be_ragged_and_interleaved(samples):
    grpo, rloo = [], []
    for reward, label in samples:
        group = [r for r, other in samples if other == label]
        alone = len(group) == 1
        grpo.append(
            0 if alone else (reward - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)
        )
        rloo.append(0 if alone else reward - (sum(group) - reward) / (len(group) - 1))
    rewards, groups = tensor([r for r, _ in samples]), tensor([g for _, g in samples])
    assert ppo.grpo_advantages(rewards, groups).tolist() == approx(grpo, abs=1e-5)
    assert ppo.rloo_advantages(rewards, list(groups)).tolist() == approx(rloo, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reward", [0.1, 1 / 3, 1e6 + 0.7])
def test_equal_rewards_give_exactly_zero(reward, dtype):
    rewards, groups, lengths = torch.full((7,), reward, dtype=dtype), [0] * 7, range(1, 8)
    assert not ppo.grpo_advantages(rewards, groups).any()
    assert not ppo.rloo_advantages(rewards, groups).any()
    assert not ppo.reinforce_pp_advantages(rewards, lengths).any()
    assert not ppo.reinforce_pp_advantages(rewards, lengths, groups=groups).any()


def test_reinforce_pp_whitens_discounted_returns():
    options = {"mask": tensor([1, 0, 1, 1]), "token_rewards": tensor([-1.0, 9, 0, 0]), "gamma": 0.5}
    rewards, lengths = tensor([4.0, 1.0]), [3, 1]
    returns = ppo.reinforce_pp_advantages(rewards, lengths, whiten=False, **options)
    assert returns.tolist() == [1, 0, 4, 1]  # mean 2, unbiased variance 3
    whitened = ppo.reinforce_pp_advantages(rewards, lengths, **options)
    assert whitened.tolist() == approx([x / math.sqrt(3) for x in (-1, 0, 2, -1)])


def test_reinforce_pp_with_a_baseline():
    # Centred rewards are -1, 1, 1 and 0 by token: mean 0.25, unbiased variance 11 / 12.
    advantages = ppo.reinforce_pp_advantages(tensor([0.0, 2.0, 5.0]), [1, 2, 1], groups="aab")
    assert advantages.tolist() == approx([(x - 0.25) / math.sqrt(11 / 12) for x in (-1, 1, 1, 0)])
    assert ppo.reinforce_pp_advantages(tensor([1.0]), [2], mask=torch.zeros(2)).tolist() == [0, 0]
