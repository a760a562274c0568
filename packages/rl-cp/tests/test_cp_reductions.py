"""Weights, sums and whitening in one process."""

import math

import cp_reference as ref
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import rl_cp
from rl_cp import Batch, Layout, Shard, compat, token_weights, weighted_sum, whiten


def responses_only(lengths, masks=None, **options):
    return Shard(Batch([n + 1 for n in lengths], lengths, masks), Layout(), **options)


def test_each_average_by_hand():
    batch = Batch([2, 3, 5, 2], [1, 2, 4, 1], [[1], [1, 1], [1, 0, 1, 1], [0]])
    ids = {"rollout_ids": [7, 7, None, None], "prompt_ids": "aaab", "length": 5}
    divisors = {
        "token": [6, 6, 6],
        "sample": [4, 8, 12],
        "rollout": [9, 9, 9],
        "prompt": [12, 12, 12],
        "constant": [15, 15, 15],
    }
    for name, (a, b, c) in divisors.items():
        weights = token_weights(batch, name, **ids, dtype=torch.float64)
        assert weights.tolist() == [1 / a, 1 / b, 1 / b, 1 / c, 0, 1 / c, 1 / c, 0], name


def test_ids_may_be_tensors():
    batch, ids = Batch([2, 2, 2], [1, 1, 1]), torch.tensor([9, 4, 9])
    for given_ids in (ids, list(ids)):
        assert token_weights(batch, "rollout", rollout_ids=given_ids).tolist() == [0.25, 0.5, 0.25]


@pytest.mark.parametrize("cuts", [[5], [1, 4], [1, 0, 2, 2], [3, 2]])
def test_a_token_mean_is_2_under_every_split(cuts):
    weights = token_weights(Batch([2, 5], [1, 4]), "token", dtype=torch.float64)
    losses = torch.tensor([6.0, 1, 1, 1, 1])
    total = sum(map(weighted_sum, losses.split(cuts), weights.split(cuts)))
    assert total.item() == pytest.approx(2)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_masked_value_is_never_read(bad):
    shard = responses_only([3], [[1, 0, 1]])
    with ref.bare_mpu(1, 0):
        ways = [
            lambda x: weighted_sum(x, token_weights(shard.batch, "token")),
            lambda x: weighted_sum(x, token_weights(shard.batch, "token").requires_grad_()),
            lambda x: shard.sample_means(shard.take_trained(x), None).sum(),
            compat.get_sum_of_sample_mean([4], [3], [torch.tensor([1, 0, 1])]),
        ]
    for mean in ways:
        values = torch.tensor([2, bad, 4], requires_grad=True)
        assert mean(values) == 3
        assert torch.autograd.grad(mean(values), values)[0].tolist() == [0.5, 0, 0.5]
        assert mean(torch.tensor([math.nan, 0, 4])).isnan()


@pytest.mark.parametrize("average", ref.AVERAGES)
@pytest.mark.parametrize("lengths", [[2, 0, 1], []])
def test_a_wholly_masked_batch_has_loss_and_gradient_0(average, lengths):
    shard = responses_only(lengths, [[0] * n for n in lengths])
    weights = token_weights(shard.batch, average, prompt_ids=lengths, length=4)
    values = torch.full((sum(lengths),), math.nan, requires_grad=True)
    means = shard.sample_means(shard.take_trained(values), None)
    loss = weighted_sum(values, weights) + means.sum()
    loss.backward()
    assert loss == 0
    assert values.grad.tolist() == [0] * sum(lengths)


@ref.seeded(max_examples=60)
@given(
    st.lists(st.sampled_from([0, 1, 31, 32, 33, 64]) | st.integers(0, 200), max_size=8),
    st.sampled_from([(), (3,)]),
    st.booleans(),
    st.booleans(),
)
def test_sample_sums_match_a_loop(lengths, tail, exact, in_blocks):
    values = torch.randn(sum(lengths), *tail, generator=torch.Generator().manual_seed(0))
    shard = responses_only(lengths)
    shard._segments._scatters_all = not in_blocks  # so few rows would never go in blocks
    sums = shard.sample_sums(values, None, exact=exact)
    spread = shard.sample_sums(values, None, exact=exact, per_token=True)
    assert sums.shape == (len(lengths), *tail)
    for total, copies, part in zip(sums, spread.split(lengths), values.split(lengths), strict=True):
        torch.testing.assert_close(total, part.double().sum(0).float())
        assert copies.eq(total).all()


def test_large_inputs_take_the_tiled_paths():
    lengths = [700_001, 3, 400_000]
    shard = responses_only(lengths)
    values = torch.rand(sum(lengths), generator=torch.Generator().manual_seed(0)).requires_grad_()
    weights = token_weights(shard.batch, "sample")
    expected = sum(part.double().mean() for part in values.split(lengths)) / 3
    (gradient,) = torch.autograd.grad(expected, values)
    for loss in (
        weighted_sum(values, weights),
        shard.sample_means(values, None).mean(),
        shard.sample_means(values, None, exact=True).mean(),
    ):
        assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
        torch.testing.assert_close(
            torch.autograd.grad(loss, values)[0], gradient, atol=0, rtol=1e-6
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@ref.seeded(max_examples=60)
@given(data=st.data())
def test_exact_sums_are_order_free_and_accurate_over_the_whole_range(dtype, data):
    bound = 2.0**120 if dtype == torch.float32 else 2.0**1000
    floats = st.floats(-bound, bound, width=8 * dtype.itemsize)
    terms = data.draw(st.lists(floats, max_size=12))
    terms += [-term for term in terms[::2]]
    both = torch.tensor(terms + data.draw(st.permutations(terms)), dtype=dtype)
    first, second = responses_only([len(terms)] * 2).sample_sums(both, None, exact=True).tolist()
    info, exact = torch.finfo(dtype), math.fsum(terms)
    assert first.hex() == second.hex()
    assert abs(first - exact) <= info.eps * abs(exact) + 2**-50 * math.fsum(map(abs, terms))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("exact", [False, True])
def test_infinity_and_nan_stay_in_their_sample(dtype, exact):
    inf, nan = math.inf, math.nan
    values = torch.tensor([inf, 1, -inf, 1, inf, -inf, nan, 1, 1, 2], dtype=dtype)
    sums = responses_only([2] * 5).sample_sums(values, None, exact=exact)
    assert str(sums.tolist()) == "[inf, -inf, nan, nan, 3.0]"


def test_only_exact_sums_ignore_the_neighbouring_sample():
    values = torch.randn(20_000, generator=torch.Generator().manual_seed(0))

    def distinct_sums(exact):
        rows = {n: torch.cat([torch.ones(n), values]) for n in range(32)}
        shards = {n: responses_only([n, len(values)]) for n in rows}
        sums = [shards[n].sample_sums(x, None, exact=exact) for n, x in rows.items()]
        return {pair[1].item() for pair in sums}

    assert len(distinct_sums(exact=True)) == 1 < len(distinct_sums(exact=False))


def test_an_exact_float32_sum_refuses_more_terms_than_it_can_hold(monkeypatch):
    monkeypatch.setattr("rl_cp._shard.MAX_FLOAT32_TERMS", 3)
    with pytest.raises(ValueError, match="at most 3 tokens of one sample"):
        responses_only([4]).sample_sums(torch.ones(4), None, exact=True)


def test_bfloat16_is_summed_in_float32():
    values = torch.ones(1001, dtype=torch.bfloat16, requires_grad=True)
    total = responses_only([1001]).sample_sums(values, None) + weighted_sum(values, values.detach())
    total.backward()
    assert total.item() == 2002
    assert values.grad.eq(2).all()


def test_first_and_second_derivatives():
    shard = responses_only([3, 0, 2])
    values = torch.tensor([0.3, -1, 2, 5, 0.1], dtype=torch.float64, requires_grad=True)
    mask = torch.tensor([1, 1, 0, 1, 1])
    for function in (
        lambda x: shard.sample_means(x, None).mul_(2),
        lambda x: shard.sample_means(x, None, per_token=True, exact=True),
        lambda x: shard.gather_trained(x, None),
        lambda x: weighted_sum(x, mask),
        lambda x: whiten(x, None, mask=mask),
    ):
        assert torch.autograd.gradcheck(function, values)
        assert torch.autograd.gradgradcheck(function, values)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("unbiased", [False, True])
def test_whitening_survives_a_large_mean_and_masked_nan(exact, unbiased):
    kept = torch.tensor([1.0, 2, 3, 10], dtype=torch.float64) + 1e9
    values = torch.cat([kept, torch.full((2,), math.nan)]).view(2, 3)
    options = {"mask": ~values.isnan(), "exact": exact, "unbiased": unbiased, "eps": 0}
    expected = (kept - kept.mean()) / kept.std(unbiased=unbiased)
    for shift_mean, offset in ((True, 0), (False, kept.mean())):
        result = whiten(values, None, shift_mean=shift_mean, **options).flatten()
        torch.testing.assert_close(result[:4], expected + offset, rtol=1e-12, atol=0)
        assert result[4:].tolist() == [0, 0]


@pytest.mark.parametrize("values", [[], [5.0], [5.0, 5.0]])
def test_whitening_without_spread_gives_zeros(values):
    assert whiten(torch.tensor(values), None, eps=0).tolist() == [0] * len(values)


class CountOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def test_reductions_neither_read_the_device_nor_loop_over_samples():
    def operations(samples):
        # A meta tensor has no data, so anything that would wait for a GPU raises instead.
        shard = responses_only([50] * samples, device="meta")
        values = torch.ones(50 * samples, device="meta", requires_grad=True)
        with ref.bare_mpu(1, 0):
            masks = values.detach().split(50)
            reducer = compat.get_sum_of_sample_mean([51] * samples, [50] * samples, masks)
        with CountOperations() as counter:
            results = [reducer(values), weighted_sum(values, values.detach())]
            results.append(shard.gather_trained(values, None))
            for exact in (False, True):
                results.append(shard.sample_means(values, None, exact=exact))
                results.append(shard.sample_sums(values, None, exact=exact, per_token=True))
                results.append(whiten(values, None, mask=values > 0, exact=exact))
            sum(result.sum() for result in results).backward()
            metrics = rl_cp.Metrics()
            for kind in ("sum", "mean", "std", "min", "max"):
                getattr(metrics, kind)(kind, values, mask=values > 0)
        return counter.count

    assert operations(4) == operations(400)


ONE = Batch([3], [2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: token_weights(ONE, "mean"), "average must be one of"),
        (lambda: token_weights(ONE, "prompt"), "needs prompt_ids"),
        (lambda: token_weights(ONE, "constant"), "needs a positive length"),
        (lambda: token_weights(ONE, "constant", length=math.nan), "needs a positive length"),
        (lambda: token_weights(ONE, "rollout", rollout_ids=[1, 2]), "2 entries for 1 samples"),
        (lambda: token_weights(ONE, "rollout", rollout_ids=[math.nan]), "sample 0: .* NaN"),
        (lambda: token_weights(ONE, "token", dtype=torch.int64), "floating-point"),
        (lambda: weighted_sum(torch.ones(2, 1), torch.ones(2)), r"weights has \[2\]"),
        (lambda: whiten(torch.ones(2), None, mask=torch.ones(3)), r"mask has \[3\]"),
        (lambda: whiten(torch.ones(2), None, eps=-1), "eps"),
        (lambda: rl_cp.loss_scale(dp_cp_size=0), "dp_cp_size"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("shape", [(0,), (0, 3)])
def test_the_weighted_sum_of_a_plain_empty_tensor_has_a_backward_pass(shape):
    values, weights = torch.empty(0), torch.empty(shape)
    total = weighted_sum(values, weights)
    total.backward()
    assert total == 0
    assert not values.requires_grad
    with torch.no_grad():
        assert not weighted_sum(values, weights).requires_grad
    with pytest.raises(ValueError, match="but weights has"):
        weighted_sum(values, torch.ones(1))
